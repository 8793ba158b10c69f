# Detectron2's rotated Faster R-CNN, with the backbone, FPN and schedule of `igoformer`.
_BASE_: ../igoformer/r50.yaml
VERSION: 2
MODEL:
  META_ARCHITECTURE: RotatedRCNN
  ANCHOR_GENERATOR:
    NAME: RotatedAnchorGenerator
    SIZES: [[16], [32], [64], [128], [256]]
    ASPECT_RATIOS: [[0.5, 1.0, 2.0]]
    ANGLES: [[-30, 0, 30]]
  PROPOSAL_GENERATOR:
    NAME: RRPN
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    BBOX_REG_WEIGHTS: [1.0, 1.0, 1.0, 1.0, 1.0]
    NMS_THRESH: 0.8
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TEST: 1000
  ROI_HEADS:
    NAME: RROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
    SCORE_THRESH_TEST: 0.01
    NMS_THRESH_TEST: 0.3
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_TYPE: ROIAlignRotated
    POOLER_RESOLUTION: 7
    POOLER_SAMPLING_RATIO: 2
    BBOX_REG_WEIGHTS: [10.0, 10.0, 5.0, 5.0, 5.0]
