# Tables 1 and 2: whole 800 px images, so nothing is tiled or merged. 36 epochs.
_BASE_: r50.yaml
VERSION: 2
MODEL:
  NUM_CLASSES: 20
DATASETS:
  TRAIN: [dior_train, dior_val]
  TEST: [dior_test]
TILES:
  # A little room, so that an image a few pixels over 800 stays whole.
  SIZE: 832
  SUBDIVIDE: False
TEST:
  DETECTIONS_PER_IMAGE: 300
  BEST_CLASS_ONLY: False
  DUPLICATE_IOU: 1.0
  MIN_SCORE: 0.0
