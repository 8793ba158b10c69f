# `igoformer`: the paper's model and optimiser, for your own data.
VERSION: 2
MODEL:
  META_ARCHITECTURE: IGOFormer
  NUM_QUERIES: 500
  BACKBONE:
    NAME: build_timm_fpn_backbone
    FREEZE_AT: 2
  TIMM:
    NAME: resnet50.tv_in1k
  FPN:
    OUT_CHANNELS: 256
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.0001
  WEIGHT_DECAY: 0.0001
  CLIP_NORM: 1.0
  EPOCHS: 36.0
