# One hour of training on two CPU cores for each model, scored on val. A row's length is twice the
# samples per core-hour that `--time steps` gave; YOLO's is rounded up to whole epochs. Only nano
# was timed on both data sets, from its random start; the others have their HIT-UAV time on both.
nwpu: &nwpu {INPUT.SCALE: 0.6}  # as planned, and about what YOLO's resizing comes to
random: &random {MODEL.TIMM.WEIGHTS: "", MODEL.BACKBONE.FREEZE_AT: 0}
recipe: &recipe {INPUT.MOSAIC: 1.0, SOLVER.ALGORITHM: muon, SOLVER.BASE_LR: 0.001}

rows:
  - &nano {name: igoformer-nano, model: igoformer-nano, data: hit_uav, set: {SOLVER.MAX_ITER: 4530}}
  - &scratch {<<: *nano, name: "igoformer-nano, random start", set: {<<: *random, SOLVER.MAX_ITER: 4530}}
  - &small {name: igoformer-small, model: igoformer-small, data: hit_uav, set: {SOLVER.MAX_ITER: 580}}
  - &rcnn {name: Rotated Faster R-CNN, model: baselines/rotated_faster_rcnn_small.yaml, data: hit_uav, set: {<<: *recipe, SOLVER.MAX_ITER: 440}}
  - &n {name: YOLO26n-obb, model: yolo26n-obb, data: hit_uav, set: {epochs: 10}}
  - &s {name: YOLO26s-obb, model: yolo26s-obb, data: hit_uav, set: {epochs: 3}}
  - {<<: *nano, data: nwpu_vhr10, set: {<<: *nwpu, SOLVER.MAX_ITER: 3300}}
  - {<<: *scratch, data: nwpu_vhr10, set: {<<: [*nwpu, *random], SOLVER.MAX_ITER: 3300}}
  - {<<: *small, data: nwpu_vhr10, set: {<<: *nwpu, SOLVER.MAX_ITER: 580}}
  - {<<: *rcnn, data: nwpu_vhr10, set: {<<: [*nwpu, *recipe], SOLVER.MAX_ITER: 440}}
  - {<<: *n, data: nwpu_vhr10, set: {epochs: 22}}
  - {<<: *s, data: nwpu_vhr10, set: {epochs: 6}}
