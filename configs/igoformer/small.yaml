# `igoformer-small`: our recipe on a model that a CPU can train.
_BASE_: [small_paper.yaml, recipe.yaml]
VERSION: 2
