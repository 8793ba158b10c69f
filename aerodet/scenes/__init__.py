"""Scenes of any size: reading them by window, tiling them and merging the tiles' detections."""
