# Table IV: IGA alone.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    NUM_GROUPS: 1
    MATCHING:
      SMOOTHING: none
