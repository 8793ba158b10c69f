# Table V: IGA, then MDI.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    INTERACTIONS: [IGA, MDI]
