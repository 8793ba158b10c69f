"""Data sets in Detectron2's catalog, and the way from them to training batches."""
