# Detectron2's rotated Faster R-CNN, on the backbone, FPN and schedule of the small IGOFormer.
_BASE_: [rotated_faster_rcnn.yaml, ../igoformer/small_paper.yaml]
VERSION: 2
MODEL:
  META_ARCHITECTURE: RotatedRCNN
  NUM_QUERIES: 500
  RPN:
    PRE_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TEST: 500
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 256
