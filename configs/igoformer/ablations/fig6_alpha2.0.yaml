# Fig. 6: alpha = 2.0.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    MATCHING:
      ALPHA: 2.0
