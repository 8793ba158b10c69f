# Table IV: no IGA, MG or MBM. Sparse R-CNN's layer with our proposals and an angle.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    INTERACTIONS: [DI]
    NUM_GROUPS: 1
    MATCHING:
      SMOOTHING: none
