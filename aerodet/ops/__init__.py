"""The weighted gather, and the sampling operations that are built on it."""
