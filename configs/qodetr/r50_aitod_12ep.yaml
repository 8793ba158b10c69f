# The 12-epoch schedule.
_BASE_: r50_aitod.yaml
VERSION: 2
SOLVER:
  EPOCHS: 12.0
  DECAY_AT: [0.9166666667]  # after 11 epochs
