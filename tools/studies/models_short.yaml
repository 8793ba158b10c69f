# Rows of models.yaml with the time of one of YOLO26n-obb's epochs: about 13 minutes of one CPU core.
random: &random {MODEL.TIMM.WEIGHTS: "", MODEL.TIMM.FREEZE_NORMS: False, MODEL.BACKBONE.FREEZE_AT: 0}

rows:
  - &nano {name: igoformer-nano, model: igoformer-nano, data: hit_uav, set: {SOLVER.MAX_ITER: 550}}
  - {name: YOLO26n-obb, model: yolo26n-obb, data: hit_uav, set: {epochs: 1}}
  - {<<: *nano, name: "igoformer-nano, random start", set: {<<: *random, SOLVER.MAX_ITER: 490}}
