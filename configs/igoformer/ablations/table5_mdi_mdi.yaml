# Table V: MDI twice.
_BASE_: full.yaml
VERSION: 2
MODEL:
  IGOFORMER:
    INTERACTIONS: [MDI, MDI]
