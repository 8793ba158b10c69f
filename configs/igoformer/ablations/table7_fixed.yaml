# Table VII: fixed factors. The paper gives no value; 0.5 is ours.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    MATCHING:
      SMOOTHING: fixed
      FIXED_FACTOR: 0.5
