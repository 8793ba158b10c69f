"""Scoring protocols, and the Detectron2 evaluator that applies them."""
