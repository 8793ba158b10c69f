# Table VII: without smoothing.
_BASE_: table4_iga_mg.yaml
VERSION: 2
