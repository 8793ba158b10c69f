# Rows of models.yaml in minutes, not hours. None takes longer than one of YOLO26n-obb's epochs.
random: &random {MODEL.TIMM.WEIGHTS: "", MODEL.BACKBONE.FREEZE_AT: 0}

rows:
  - &nano {name: "nano, pretrained, 550 steps", model: igoformer-nano, data: hit_uav, set: {SOLVER.MAX_ITER: 550}}
  - {<<: *nano, name: "nano, random, 160 steps", set: {<<: *random, SOLVER.MAX_ITER: 160}}
  - {name: "YOLO26n-obb, random, 1 epoch", model: yolo26n-obb, data: hit_uav, set: {epochs: 1}}
