# With ResNet-101.
_BASE_: r50_dior_12ep.yaml
VERSION: 2
MODEL:
  TIMM:
    NAME: resnet101.tv_in1k
