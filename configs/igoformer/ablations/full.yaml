# The whole model, trained on DOTA-v1.0 train and scored on val. It is the last row of Tables IV
# and VII, MDI then IGA in Table V, M = 8 in Table VI and alpha = 0.8 in Fig. 6.
_BASE_: ../r50_dota_v1.yaml
VERSION: 2
DATASETS:
  TRAIN: [dota_v1_train]
  TEST: [dota_v1_val]
