"""What query-based detectors share: backbones, layers, matching and losses."""
