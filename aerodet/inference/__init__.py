"""Prediction on whole scenes, for any model. Nothing here imports PyTorch or Detectron2."""
