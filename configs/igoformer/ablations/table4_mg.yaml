# Table IV: MG alone.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    INTERACTIONS: [MDI]
    MATCHING:
      SMOOTHING: none
