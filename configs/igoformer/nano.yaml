# `igoformer-nano`: our recipe on a model that runs in real time on one CPU core.
_BASE_: small.yaml
VERSION: 2
MODEL:
  BACKBONE:
    NAME: build_timm_light_fpn_backbone
  TIMM:
    NAME: mobilenetv4_conv_small.e2400_r224_in1k
    # The full network has 17. The last ones, at stride 32, do little for small objects.
    NUM_BLOCKS: 12
    # The full stem has 32. With all of them, the first two convolutions take a third of the time.
    STEM_CHANNELS: 16
    FREEZE_NORMS: False
  FPN:
    IN_FEATURES: [res3, res4, res5]
    OUT_CHANNELS: 64
  IGOFORMER:
    NUM_STAGES: 2
    NUM_HEADS: 4
    FFN_DIM: 256
    ROI_SIZE: 5
    ROI_SAMPLES: 1
