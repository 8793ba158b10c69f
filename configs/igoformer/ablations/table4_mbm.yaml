# Table IV: MBM alone.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    INTERACTIONS: [DI]
    NUM_GROUPS: 1
