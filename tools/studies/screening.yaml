# Our options on a short budget. A folder without val is scored on 15% of its images, held out.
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
qodetr: &qodetr
  MODEL.QODETR.DENSE_PROPOSALS: 5
  MODEL.QODETR.IOU_AWARE: True
  MODEL.QODETR.CLASS_WEIGHT: 2.0
  # At half resolution, which makes the median object 25 px.
  TILES.SIZE: 1024
  INPUT.SCALE_RANGE: [0.5, 0.5]
  TEST.SCALES: [0.5]
  SOLVER.MAX_ITER: 300
muon: &muon {SOLVER.ALGORITHM: muon, SOLVER.BASE_LR: 0.001, SOLVER.BACKBONE_LR_FACTOR: 1}

rows:
  - &hit_uav
    name: IGOFormer with its five options, AdamW
    model: igoformer/small_paper.yaml
    data: hit_uav/train
    set: *igoformer
  - <<: *hit_uav
    name: at 4 times the rate
    set: &rate {<<: *igoformer, SOLVER.BASE_LR: 0.0008, SOLVER.BACKBONE_LR_FACTOR: 0.5}
  - {<<: *hit_uav, name: and with the backbone's norms free, set: {<<: *rate, MODEL.TIMM.FREEZE_NORMS: False}}
  - {<<: *hit_uav, name: with mosaics, set: &mosaic {<<: *igoformer, INPUT.MOSAIC: 1.0}}
  - {<<: *hit_uav, name: and 10 times the backbone's rate, set: {<<: *mosaic, SOLVER.BACKBONE_LR_FACTOR: 10}}
  - {<<: *hit_uav, name: with mosaics and Muon (our recipe), set: &ours {<<: [*mosaic, *muon]}}
  - {<<: *hit_uav, name: ours without dense proposals, set: {<<: *ours, MODEL.IGOFORMER.DENSE_PROPOSALS: 0}}
  - {<<: *hit_uav, name: ours without IoU-aware scores, set: {<<: *ours, MODEL.IGOFORMER.IOU_AWARE: False}}
  - {<<: *hit_uav, name: ours without box positions, set: {<<: *ours, MODEL.IGOFORMER.BOX_POSITION: False}}
  - <<: *hit_uav
    name: ours without the relative box loss
    set:
      <<: *ours
      MODEL.IGOFORMER.RELATIVE_BOX_LOSS: False
      MODEL.IGOFORMER.BOX_WEIGHT: 5.0
      MODEL.IGOFORMER.IOU_WEIGHT: 5.0
  - {<<: *hit_uav, name: ours without noisy queries, set: {<<: *ours, MODEL.IGOFORMER.NOISY_QUERIES: 0}}
  - {<<: *hit_uav, name: ours with quarter turns, set: {<<: *ours, INPUT.TURNS: quarter}}
  - {<<: *hit_uav, name: ours with scaling, set: {<<: *ours, INPUT.SCALE_RANGE: [0.8, 1.25]}}
  - {<<: *hit_uav, name: ours with weight averaging, set: {<<: *ours, SOLVER.AVERAGE_OVER: 0.1}}

  - &nwpu
    name: QO-DETR with its two options, AdamW
    model: qodetr/small_paper.yaml
    data: nwpu_vhr10/train
    set: *qodetr
  - {<<: *nwpu, name: with Muon, set: {<<: [*qodetr, *muon]}}
  - {<<: *nwpu, name: with Muon and mosaics (our recipe), set: &both {<<: [*qodetr, *muon], INPUT.MOSAIC: 1.0}}
  - {<<: *nwpu, name: ours without dense proposals, set: {<<: *both, MODEL.QODETR.DENSE_PROPOSALS: 0}}
  - {<<: *nwpu, name: ours without IoU-aware scores, set: {<<: *both, MODEL.QODETR.IOU_AWARE: False}}
