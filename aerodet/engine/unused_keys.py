"""Detectron2's keys that the trainer does not read, each with what replaces it."""

from collections.abc import Callable

from detectron2.config import CfgNode

from aerodet.config import warn_if_set

_ALWAYS = {
    "SOLVER.AMP.": "MODEL.PRECISION",
    "SOLVER.REFERENCE_WORLD_SIZE": "SOLVER.IMS_PER_PASS to keep the batch size on fewer GPUs",
    "TEST.EXPECTED_RESULTS": "the scores that Trainer.train returns",
    "TEST.PRECISE_BN.": "Detectron2's PreciseBN hook in Trainer.build_hooks",
}
_SGD_ONLY = {
    "SOLVER.CLIP_GRADIENTS.": "SOLVER.CLIP_NORM",
    **dict.fromkeys(
        ("SOLVER.MOMENTUM", "SOLVER.NESTEROV", "SOLVER.BIAS_LR_FACTOR", "SOLVER.WEIGHT_DECAY_"),
        "SOLVER.ALGORITHM sgd, or override Trainer.build_optimizer",
    ),
}
_TRAIN_LOADER = {
    **dict.fromkeys(
        ("INPUT.MIN_SIZE_TRAIN", "INPUT.MAX_SIZE_TRAIN"), "TILES.SIZE and INPUT.SCALE_RANGE"
    ),
    "INPUT.RANDOM_FLIP": "INPUT.FLIPS",
    **dict.fromkeys(
        ("DATALOADER.SAMPLER_TRAIN", "DATALOADER.REPEAT_", "DATALOADER.ASPECT_RATIO_GROUPING"),
        "an override of Trainer.build_train_loader",
    ),
}
_TEST_LOADER = {
    **dict.fromkeys(("INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST"), "TILES.SIZE and INPUT.SCALE"),
    **dict.fromkeys(("TEST.AUG.MIN_SIZES", "TEST.AUG.MAX_SIZE"), "TEST.SCALES"),
}


def warn_of_unused_keys(cfg: CfgNode, overrides: Callable[[str], bool]) -> None:
    """`overrides` says whether a method of the trainer is the user's own, which may read them."""
    unused = dict(_ALWAYS)
    if cfg.SOLVER.ALGORITHM != "sgd" and not overrides("build_optimizer"):
        unused |= _SGD_ONLY
    if not (overrides("build_train_loader") or overrides("build_mapper")):
        unused |= _TRAIN_LOADER
    if not overrides("build_test_loader"):
        unused |= _TEST_LOADER
    warn_if_set(cfg, unused)
