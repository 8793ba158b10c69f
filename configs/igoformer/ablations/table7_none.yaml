# Table VII: without smoothing.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    MATCHING:
      SMOOTHING: none
