# Table VI: M = 16.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    NUM_GROUPS: 16
