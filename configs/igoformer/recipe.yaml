# Our training recipe. It is merged into a model's config: see plus.yaml and small.yaml.
VERSION: 2
MODEL:
  IGOFORMER:
    DENSE_PROPOSALS: 7
    IOU_AWARE: True
    BOX_POSITION: True
    RELATIVE_BOX_LOSS: True
    BOX_WEIGHT: 2.0
    IOU_WEIGHT: 2.0
    NOISY_QUERIES: 100
INPUT:
  MOSAIC: 1.0
SOLVER:
  ALGORITHM: muon
  BASE_LR: 0.001
  BACKBONE_LR_FACTOR: 1.0
  EPOCHS: 12.0
  DECAY_AT: [0.8, 0.95]
