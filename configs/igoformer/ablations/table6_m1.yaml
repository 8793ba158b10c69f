# Table VI: M = 1.
_BASE_: table4_iga_mbm.yaml
VERSION: 2
