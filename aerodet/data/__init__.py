"""Data sets: finding, checking and registering them, and loading training batches."""
