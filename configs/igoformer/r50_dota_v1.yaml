# Table I, R-50: 1024 px patches that overlap by 200, cut and merged as MMRotate does.
_BASE_: r50.yaml
VERSION: 2
MODEL:
  NUM_CLASSES: 15
DATASETS:
  TRAIN: [dota_v1_train, dota_v1_val]
  TEST: [dota_v1_test]
TILES:
  SIZE: 1024
  OVERLAP: 200
  CUT_OBJECTS: mmrotate
  MERGE: nms
  SUBDIVIDE: False
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: True
TEST:
  BEST_CLASS_ONLY: False
  DUPLICATE_IOU: 1.0
  MIN_SCORE: 0.0
