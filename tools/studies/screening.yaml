igoformer: &igoformer
  MODEL.IGOFORMER.DENSE_PROPOSALS: 7
  MODEL.IGOFORMER.IOU_AWARE: True
  MODEL.IGOFORMER.BOX_POSITION: True
  MODEL.IGOFORMER.RELATIVE_BOX_LOSS: True
  MODEL.IGOFORMER.BOX_WEIGHT: 2.0
  MODEL.IGOFORMER.IOU_WEIGHT: 2.0
  MODEL.IGOFORMER.NOISY_QUERIES: 40
  MODEL.NUM_QUERIES: 50
  TILES.SIZE: 352
  TILES.OVERLAP: 64
  DATALOADER.FILTER_EMPTY_ANNOTATIONS: True
  SOLVER.MAX_ITER: 400

rows:
  - &hit {name: start, model: igoformer/small_paper.yaml, data: hit_uav/train, set: *igoformer}
  - {<<: *hit, name: rate3, set: &rate {<<: *igoformer, SOLVER.BASE_LR: 0.0008, SOLVER.BACKBONE_LR_FACTOR: 0.5}}
  - {<<: *hit, name: mosaic, set: {<<: *igoformer, INPUT.MOSAIC: 0.75}}
  - {<<: *hit, name: context, set: {<<: *igoformer, MODEL.IGOFORMER.ROI_CONTEXT: 1.5}}
  - {<<: *hit, name: norms, set: {<<: *rate, MODEL.TIMM.FREEZE_NORMS: False}}
  - {<<: *hit, name: cascade, set: {<<: *igoformer, MODEL.IGOFORMER.CLASS_CASCADE: True}}
  - {<<: *hit, name: identity, set: &identity {<<: *igoformer, MODEL.IGOFORMER.IDENTITY_START: True}}
  - {<<: *hit, name: vector, set: {<<: *igoformer, MODEL.IGOFORMER.VECTOR_ANGLE: True}}
