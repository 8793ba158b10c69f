# `igoformer-tiny`: the demo's model, small enough to learn from random weights in minutes.
_BASE_: small.yaml
VERSION: 2
MODEL:
  NUM_QUERIES: 24
  TIMM:
    NAME: test_resnet.r160_in1k
  FPN:
    OUT_CHANNELS: 64
  IGOFORMER:
    NUM_STAGES: 2
    NUM_HEADS: 4
    FFN_DIM: 256
    NOISY_QUERIES: 16
TILES:
  SIZE: 160
  OVERLAP: 64
