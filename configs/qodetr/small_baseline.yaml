# `qodetr-small` with the paper's three switches off.
_BASE_: small.yaml
VERSION: 2
MODEL:
  QODETR:
    QUERY_PROPOSAL_GENERATION: False
    GROUP_DENOISING: False
    CASCADE_REFINEMENT: False
