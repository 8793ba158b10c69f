# Table I, Swin-T.
_BASE_: r50_dota_v1.yaml
VERSION: 2
MODEL:
  BACKBONE:
    FREEZE_AT: 0
  TIMM:
    NAME: swin_tiny_patch4_window7_224.ms_in1k
