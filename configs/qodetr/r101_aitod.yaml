# With ResNet-101.
_BASE_: r50_aitod.yaml
VERSION: 2
MODEL:
  TIMM:
    NAME: resnet101.tv_in1k
