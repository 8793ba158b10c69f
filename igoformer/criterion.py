"""IGOFormer's label assignment and losses (Section III-E, Eq. 17)."""

from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.utils.events import get_event_storage
from torch import Tensor

from aerodet.geometry.box_iou import iou
from aerodet.modeling.assignment import identity_shift, match
from aerodet.modeling.losses import SetLoss, box_distances
from aerodet.modeling.structures import Predictions, Targets
from igoformer.boxes import relative_distance, tile_distance
from igoformer.momentum import Momentum

# Matching each stage by itself as well, only to log how unstable that is, costs a second solve.
_COMPARE_PERIOD = 10


class Criterion:
    """Matches predictions to objects and returns their losses."""

    @configurable
    def __init__(self, *, terms: SetLoss, momentum: Momentum) -> None:
        self.terms, self.momentum = terms, momentum

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model = cfg.MODEL.IGOFORMER
        weights = model.CLASS_WEIGHT, model.BOX_WEIGHT, model.IOU_WEIGHT
        by_tile = partial(tile_distance, tile=cfg.TILES.SIZE)
        terms = SetLoss(
            **box_distances(cfg, relative_distance if model.RELATIVE_BOX_LOSS else by_tile),
            overlap=iou,
            cost_weights=weights,
            loss_weights=weights,
            iou_aware=model.IOU_AWARE,
        )
        return {"terms": terms, "momentum": Momentum(cfg)}

    def matched_losses(
        self, stages: Predictions, proposals: Predictions | None, targets: Targets
    ) -> dict[str, Tensor]:
        """Match the decoder's stages with momentum, and the (1, B, N) proposals, if given, without.

        Logs `identity_shift`, the fraction of objects that change their query between two stages,
        and the same under stage-wise matching.
        """
        storage, count = get_event_storage(), len(stages.boxes)
        costs = self.terms.costs(stages, targets)
        problems = [self.momentum(costs, stages, targets.images)]
        if proposals is not None:
            problems.append(self.terms.costs(proposals, targets).sum(0))
        logged = {}
        if storage.iter % _COMPARE_PERIOD == 0:
            problems.append(costs.sum(0))
            logged = {
                "identity_shift": slice(count),
                "identity_shift_stagewise": slice(-count, None),
            }
        matches = match(torch.cat(problems), targets.counts)
        for name, part in logged.items():
            if (shift := identity_shift(matches.stages(part))) is not None:
                storage.put_scalar(name, shift)

        losses = self.terms.losses(stages, targets, matches.stages(slice(count)))
        if proposals is not None:
            proposal_matches = matches.stages(slice(count, count + 1))
            losses |= self.terms.losses(proposals, targets, proposal_matches, "loss_proposal")
        return losses
