# The demo's model and schedule on our own backbone and data. The bases are aerodet's own files.
_BASE_: [igoformer/tiny.yaml, demo.yaml]
VERSION: 2
MODEL:
  BACKBONE:
    NAME: build_plain_fpn_backbone
DATASETS:
  TRAIN: [survey_train]
  TEST: [survey_val]
