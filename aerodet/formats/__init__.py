"""Label and detection files: one module per format."""
