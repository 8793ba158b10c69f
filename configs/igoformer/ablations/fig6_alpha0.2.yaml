# Fig. 6: alpha = 0.2.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    MATCHING:
      ALPHA: 0.2
