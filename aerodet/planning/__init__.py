"""Choices made from the data: what to train on, with which settings, and at which thresholds."""
