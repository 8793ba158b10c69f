# Table IV: IGA and MBM. Also M = 1 in Table VI.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    NUM_GROUPS: 1
