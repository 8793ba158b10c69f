# Rows of models.yaml in minutes, not hours. None takes longer than one of YOLO26n-obb's epochs.
random: &random {MODEL.TIMM.WEIGHTS: "", MODEL.BACKBONE.FREEZE_AT: 0}

rows:
  - &nano {name: igoformer-nano, model: igoformer-nano, data: hit_uav, set: {SOLVER.MAX_ITER: 550}}
  - {<<: *nano, name: "igoformer-nano, random start", set: {<<: *random, SOLVER.MAX_ITER: 250}}
  - {name: YOLO26n-obb, model: yolo26n-obb, data: hit_uav, set: {epochs: 1}}
