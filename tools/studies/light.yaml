# Light networks, on a short budget. They are scored on 15% of the train split, held out.
short: &short {SOLVER.MAX_ITER: 500}

rows:
  - &nano {name: nano as it is, model: igoformer-nano, data: hit_uav/train, set: *short}
  - {<<: *nano, name: nano with the whole stem, set: {<<: *short, MODEL.TIMM.STEM_CHANNELS: 0}}
  - {<<: *nano, name: nano with frozen norms, set: {<<: *short, MODEL.TIMM.FREEZE_NORMS: True}}
  - {<<: *nano, name: nano at twice the rate, set: {<<: *short, SOLVER.BASE_LR: 0.002}}
  - {<<: *nano, name: nano with 3 x 3 RoIs, set: {<<: *short, MODEL.IGOFORMER.ROI_SIZE: 3}}
  - {<<: *nano, name: nano with one stage, set: {<<: *short, MODEL.IGOFORMER.NUM_STAGES: 1}}
  - {<<: *nano, name: nano with a plain FPN, set: {<<: *short, MODEL.BACKBONE.NAME: build_timm_fpn_backbone}}
  - &small {<<: *nano, name: small as it is, model: igoformer-small}
  - {<<: *small, name: small with the light FPN, set: &light {<<: *short, MODEL.BACKBONE.NAME: build_timm_light_fpn_backbone}}
  - {<<: *small, name: small with that and 5 x 5 RoIs, set: {<<: *light, MODEL.IGOFORMER.ROI_SIZE: 5, MODEL.IGOFORMER.ROI_SAMPLES: 1}}
  - {<<: *small, name: small on MobileNetV4, set: {<<: *light, MODEL.TIMM.NAME: mobilenetv4_conv_small.e2400_r224_in1k}}
