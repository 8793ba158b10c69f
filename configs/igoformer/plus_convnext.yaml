# `igoformer-plus` on a stronger backbone: ConvNeXt-T, pretrained on ImageNet-22k.
_BASE_: plus.yaml
VERSION: 2
MODEL:
  TIMM:
    NAME: convnext_tiny.fb_in22k_ft_in1k
