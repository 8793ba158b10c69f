"""QO-DETR's config keys. The defaults are the paper's model; N is MODEL.NUM_QUERIES."""

from detectron2.config import CfgNode

from aerodet.config import add_aerodet_config
from aerodet.errors import AerodetError

_STRIDES = [4, 8, 16, 32, 64]


def add_qodetr_config(cfg: CfgNode) -> None:
    """Add MODEL.QODETR, and aerodet's shared keys if they are not there yet."""
    add_aerodet_config(cfg)
    model = cfg.MODEL.QODETR = CfgNode()
    model.CHANNELS = 256
    # The encoder reads the backbone's maps from this stride on, and one more at stride 64.
    model.FINEST_STRIDE = 8
    model.ENCODER_LAYERS = 6
    model.DECODER_LAYERS = 6
    model.NUM_HEADS = 8
    model.NUM_POINTS = 4  # per head and level
    model.FFN_DIM = 2048
    # Coordinates are fractions of this many pixels, or of an image's side where that is longer. So
    # an object has the same anchor and the same loss in a small image as in a full tile.
    model.CANVAS = 800

    # Table 5. With all three off, this is two-stage Deformable DETR with box refinement.
    model.QUERY_PROPOSAL_GENERATION = True
    model.GROUP_DENOISING = True
    model.CASCADE_REFINEMENT = True

    model.DENOISING = CfgNode()
    # The most positive queries per image; there are as many negative ones.
    model.DENOISING.BUDGET = 100
    model.DENOISING.POSITIVE_NOISE = 1.0  # λ1
    model.DENOISING.NEGATIVE_NOISE = 2.0  # λ2
    # The probability that a query's class is drawn at random.
    model.DENOISING.CLASS_NOISE = 0.25

    model.CLASS_WEIGHT = 1.0
    model.BOX_WEIGHT = 5.0
    model.IOU_WEIGHT = 2.0
    # In matching, the class term has this weight instead.
    model.CLASS_COST = 2.0

    # Not in the paper: options for short schedules.
    # Each object supervises this many of the encoder's positions, and only local maxima become
    # queries. 0 is the paper's Hungarian matching of the top N.
    model.DENSE_PROPOSALS = 0
    # A matched query's class target is its GIoU, under the quality focal loss.
    model.IOU_AWARE = False


def level_strides(cfg: CfgNode) -> list[int]:
    """Return the stride of each level of tokens."""
    if (finest := cfg.MODEL.QODETR.FINEST_STRIDE) not in _STRIDES[:-1]:
        raise AerodetError(f"MODEL.QODETR.FINEST_STRIDE must be 4, 8, 16 or 32, not {finest}.")
    return _STRIDES[_STRIDES.index(finest) :]
