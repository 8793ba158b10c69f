# Our training recipe. It is merged into a model's config: see plus.yaml and small.yaml.
VERSION: 2
MODEL:
  QODETR:
    DENSE_PROPOSALS: 5
    IOU_AWARE: True
    CLASS_WEIGHT: 2.0
INPUT:
  MOSAIC: 1.0
SOLVER:
  ALGORITHM: muon
  BASE_LR: 0.001
  BACKBONE_LR_FACTOR: 1.0
  WARMUP_ITERS: 500
  EPOCHS: 12.0
  DECAY_AT: [0.8, 0.95]
