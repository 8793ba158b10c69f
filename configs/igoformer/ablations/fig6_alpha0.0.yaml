# Fig. 6: alpha = 0.0.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    MATCHING:
      ALPHA: 0.0
