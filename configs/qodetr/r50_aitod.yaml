# Tables 3 and 4. For AI-TOD v2, name aitod_v2_trainval and aitod_v2_test instead.
_BASE_: r50_dior.yaml
VERSION: 2
MODEL:
  NUM_CLASSES: 8
DATASETS:
  TRAIN: [aitod_v1_trainval]
  TEST: [aitod_v1_test]
TEST:
  DETECTIONS_PER_IMAGE: 1500
