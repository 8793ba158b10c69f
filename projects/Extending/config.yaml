# Our own backbone, box loss and data. train.py merges this into the demo's model and schedule.
VERSION: 2
MODEL:
  BACKBONE:
    NAME: build_plain_fpn_backbone
  BOX_LOSS: kld
  BOX_COST: kld
DATASETS:
  TRAIN: [survey_train]
  TEST: [survey_val]
