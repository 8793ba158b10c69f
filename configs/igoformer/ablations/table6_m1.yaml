# Table VI: M = 1.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    NUM_GROUPS: 1
