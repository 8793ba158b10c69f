# Table VI: M = 4.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    NUM_GROUPS: 4
