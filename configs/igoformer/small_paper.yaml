# The paper's recipe on a model that a CPU can train.
_BASE_: r50.yaml
VERSION: 2
MODEL:
  NUM_QUERIES: 100
  TIMM:
    NAME: resnet18.a1_in1k
  FPN:
    OUT_CHANNELS: 128
  IGOFORMER:
    NUM_STAGES: 3
    NUM_GROUPS: 4
    FFN_DIM: 512
TILES:
  SIZE: 640
  OVERLAP: 128
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.0002
  EPOCHS: 12.0
  DECAY_AT: [0.8, 0.95]
