# Table III: whole 800 px images, so nothing is tiled or merged.
_BASE_: r50.yaml
VERSION: 2
MODEL:
  NUM_CLASSES: 20
DATASETS:
  TRAIN: [dior_r_train, dior_r_val]
  TEST: [dior_r_test]
TILES:
  # A little room, so that an image a few pixels over 800 stays whole.
  SIZE: 832
  CUT_OBJECTS: mmrotate
  SUBDIVIDE: False
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: True
TEST:
  BEST_CLASS_ONLY: False
  DUPLICATE_IOU: 1.0
  MIN_SCORE: 0.0
