# Table 5, DeformDETR-TS-BBR: two-stage Deformable DETR with box refinement.
_BASE_: ../r50_dior_12ep.yaml
VERSION: 2
MODEL:
  QODETR:
    QUERY_PROPOSAL_GENERATION: False
    GROUP_DENOISING: False
    CASCADE_REFINEMENT: False
