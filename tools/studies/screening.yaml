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
  - {<<: *hit, name: mosaic, set: &mosaic {<<: *igoformer, INPUT.MOSAIC: 1.0}}
  - {<<: *hit, name: context, set: {<<: *mosaic, MODEL.IGOFORMER.ROI_CONTEXT: 1.5}}
  - {<<: *hit, name: norms, set: {<<: *rate, MODEL.TIMM.FREEZE_NORMS: False}}
  - {<<: *hit, name: cascade, set: {<<: *mosaic, MODEL.IGOFORMER.CLASS_CASCADE: True}}
  - {<<: *hit, name: identity, set: &identity {<<: *igoformer, MODEL.IGOFORMER.IDENTITY_START: True}}
  - {<<: *hit, name: vector, set: {<<: *igoformer, MODEL.IGOFORMER.VECTOR_ANGLE: True}}
  - {<<: *hit, name: backbone10, set: &backbone {<<: *mosaic, SOLVER.BACKBONE_LR_FACTOR: 10}}
  - {<<: *hit, name: backbone30, set: {<<: *mosaic, SOLVER.BACKBONE_LR_FACTOR: 30}}
  - {<<: *hit, name: negatives, set: {<<: *mosaic, MODEL.IGOFORMER.NEGATIVE_QUERIES: True}}
  - {<<: *hit, name: many, set: {<<: *mosaic, MODEL.IGOFORMER.ONE_TO_MANY: True}}
  - {<<: *hit, name: hausdorff, set: {<<: *mosaic, MODEL.IGOFORMER.HAUSDORFF: True}}
  - {<<: *hit, name: average, set: {<<: *mosaic, SOLVER.AVERAGE_OVER: 0.1}}
  - {<<: *hit, name: muon, set: &muon {<<: *mosaic, SOLVER.ALGORITHM: muon, SOLVER.BASE_LR: 0.001, SOLVER.BACKBONE_LR_FACTOR: 3}}
  - {<<: *hit, name: both, set: &both {<<: *muon, MODEL.IGOFORMER.CLASS_CASCADE: True, MODEL.IGOFORMER.IDENTITY_START: True, SOLVER.LR_SCHEDULER_NAME: WarmupCosineLR, SOLVER.BASE_LR: 0.0015}}
  - {<<: *hit, name: blocks, set: &blocks {<<: *muon, MODEL.IGOFORMER.ROI_CONTEXT: 1.5}}
  - &nwpu
    name: qostart
    model: qodetr/small_paper.yaml
    data: nwpu_vhr10/train
    set: &qodetr
      MODEL.QODETR.DENSE_PROPOSALS: 5
      MODEL.QODETR.IOU_AWARE: True
      MODEL.QODETR.CLASS_WEIGHT: 2.0
      TILES.SIZE: 1024
      INPUT.SCALE_RANGE: [0.5, 0.5]
      TEST.SCALES: [0.5]
      SOLVER.MAX_ITER: 300
  - {<<: *nwpu, name: qomuon, set: &qomuon {<<: *qodetr, SOLVER.ALGORITHM: muon, SOLVER.BASE_LR: 0.001, SOLVER.BACKBONE_LR_FACTOR: 1}}
  - {<<: *nwpu, name: qomosaic, set: {<<: *qomuon, INPUT.MOSAIC: 1.0}}
