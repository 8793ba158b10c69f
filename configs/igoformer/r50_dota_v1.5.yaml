# Table II.
_BASE_: r50_dota_v1.yaml
VERSION: 2
MODEL:
  NUM_CLASSES: 16
DATASETS:
  TRAIN: [dota_v1.5_train, dota_v1.5_val]
  TEST: [dota_v1.5_test]
