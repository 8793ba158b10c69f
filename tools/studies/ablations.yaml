# The papers' cumulative ablations, on the small models and a short budget. All rows have our options
# for short schedules, without which none would learn enough to be compared.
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
  SOLVER.MAX_ITER: 500
qodetr: &qodetr
  MODEL.QODETR.DENSE_PROPOSALS: 5
  MODEL.QODETR.IOU_AWARE: True
  MODEL.QODETR.CLASS_WEIGHT: 2.0
  # Half resolution, which makes the median object 25 px.
  TILES.SIZE: 1024
  INPUT.SCALE_RANGE: [0.5, 0.5]
  TEST.SCALES: [0.5]
  SOLVER.MAX_ITER: 400

rows:
  - &table5
    name: Deformable DETR
    model: qodetr/small_paper.yaml
    data: nwpu_vhr10
    seeds: [0, 1]
    set:
      <<: *qodetr
      MODEL.QODETR.QUERY_PROPOSAL_GENERATION: False
      MODEL.QODETR.GROUP_DENOISING: False
      MODEL.QODETR.CASCADE_REFINEMENT: False
  - <<: *table5
    name: + QPG
    seeds: [0]
    set: {<<: *qodetr, MODEL.QODETR.GROUP_DENOISING: False, MODEL.QODETR.CASCADE_REFINEMENT: False}
  - <<: *table5
    name: + GD
    seeds: [0]
    set: {<<: *qodetr, MODEL.QODETR.CASCADE_REFINEMENT: False}
  - <<: *table5
    name: + QCR (QO-DETR)
    set: *qodetr
