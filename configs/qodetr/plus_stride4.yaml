# `qodetr-plus` with a fifth level at stride 4, for objects of a few pixels. It has four times the tokens.
_BASE_: plus.yaml
VERSION: 2
MODEL:
  QODETR:
    FINEST_STRIDE: 4
SOLVER:
  IMS_PER_PASS: 2
