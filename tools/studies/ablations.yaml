# The papers' cumulative ablations, on the small models and a short budget. Every row has our recipe,
# without which none would learn enough to be compared.
hit_uav: &hit_uav
  TILES.SIZE: 352
  TILES.OVERLAP: 64
  DATALOADER.FILTER_EMPTY_ANNOTATIONS: True
  MODEL.NUM_QUERIES: 50
  MODEL.IGOFORMER.NOISY_QUERIES: 40
  SOLVER.MAX_ITER: 400
# At half resolution, which makes the median object 25 px.
nwpu: &nwpu
  TILES.SIZE: 1024
  INPUT.SCALE_RANGE: [0.5, 0.5]
  TEST.SCALES: [0.5]
  SOLVER.MAX_ITER: 300

rows:
  - &table4
    name: "Table IV: baseline"
    model: igoformer-small
    data: hit_uav
    seeds: [0, 1]
    set:
      <<: *hit_uav
      MODEL.IGOFORMER.INTERACTIONS: [DI]
      MODEL.IGOFORMER.NUM_GROUPS: 1
      MODEL.IGOFORMER.MATCHING.SMOOTHING: none
  - <<: *table4
    name: + IGA
    seeds: [0]
    set: {<<: *hit_uav, MODEL.IGOFORMER.NUM_GROUPS: 1, MODEL.IGOFORMER.MATCHING.SMOOTHING: none}
  - <<: *table4
    name: + MG
    seeds: [0]
    set: {<<: *hit_uav, MODEL.IGOFORMER.MATCHING.SMOOTHING: none}
  - <<: *table4
    name: + MBM
    set: *hit_uav

  - &table5
    name: "Table 5: baseline"
    model: qodetr-small
    data: nwpu_vhr10
    seeds: [0, 1]
    set:
      <<: *nwpu
      MODEL.QODETR.QUERY_PROPOSAL_GENERATION: False
      MODEL.QODETR.GROUP_DENOISING: False
      MODEL.QODETR.CASCADE_REFINEMENT: False
  - <<: *table5
    name: + QPG
    seeds: [0]
    set: {<<: *nwpu, MODEL.QODETR.GROUP_DENOISING: False, MODEL.QODETR.CASCADE_REFINEMENT: False}
  - <<: *table5
    name: + GD
    seeds: [0]
    set: {<<: *nwpu, MODEL.QODETR.CASCADE_REFINEMENT: False}
  - <<: *table5
    name: + QCR
    set: *nwpu
