# What `aerodet demo` lays over any model's config: random weights, small tiles, a short schedule.
VERSION: 2
MODEL:
  NUM_QUERIES: 24
  BACKBONE:
    FREEZE_AT: 0
  TIMM:
    WEIGHTS: ""
    FREEZE_NORMS: False
  IGOFORMER:
    ROI_SAMPLES: 1
TILES:
  SIZE: 160
  OVERLAP: 64
INPUT:
  TURNS: quarter
  # The generated scenes are crowded already, and mosaics would take a fifth of a CPU's step.
  MOSAIC: 0.0
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 1.0
  EPOCHS: 3.0
  DECAY_AT: [0.8, 0.95]
