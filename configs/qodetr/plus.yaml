# `qodetr-plus`: our recipe on the paper's model.
_BASE_: [r50.yaml, recipe.yaml]
VERSION: 2
SOLVER:
  # Over many thousands of steps, Muon needs this to keep the weights from growing.
  WEIGHT_DECAY: 0.05
  IMS_PER_BATCH: 8
