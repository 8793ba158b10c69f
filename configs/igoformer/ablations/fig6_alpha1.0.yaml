# Fig. 6: alpha = 1.0.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    MATCHING:
      ALPHA: 1.0
