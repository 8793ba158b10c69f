"""IGOFormer's config keys. The defaults are the paper's model; N is MODEL.NUM_QUERIES."""

from detectron2.config import CfgNode

from aerodet.config import add_aerodet_config


def add_igoformer_config(cfg: CfgNode) -> None:
    """Add MODEL.IGOFORMER, and aerodet's shared keys if they are not there yet."""
    add_aerodet_config(cfg)
    model = cfg.MODEL.IGOFORMER = CfgNode()
    model.NUM_STAGES = 6  # S
    model.NUM_GROUPS = 8  # M (Table VI); C is MODEL.FPN.OUT_CHANNELS
    model.NUM_HEADS = 8
    model.FFN_DIM = 2048
    model.ROI_SIZE = 7  # K
    model.ROI_SAMPLES = 2  # RoIAlign's sampling ratio: points per bin and axis
    # What a query does to its RoI features, in order (Tables IV and V): "MDI", "IGA", or "DI" for
    # Sparse R-CNN's dynamic interaction.
    model.INTERACTIONS = ("MDI", "IGA")

    model.MATCHING = CfgNode()
    # Table VII: "none" matches each stage by itself, "fixed" uses FIXED_FACTOR as η in Eq. 13,
    # and "adaptive" uses Eq. 14 and 15.
    model.MATCHING.SMOOTHING = "adaptive"
    model.MATCHING.FIXED_FACTOR = 0.5
    model.MATCHING.ALPHA = 0.8  # α in Eq. 14

    # λ in Eq. 16 and 17.
    model.CLASS_WEIGHT = 2.0
    model.BOX_WEIGHT = 5.0
    model.IOU_WEIGHT = 5.0

    # Not in the paper: options for short schedules.
    # Each object supervises this many positions of the proposal network, and only local maxima
    # become queries. 0 is the paper's Hungarian matching of the top N.
    model.DENSE_PROPOSALS = 0
    # A matched query's class target is its IoU, under the quality focal loss.
    model.IOU_AWARE = False
    # Self-attention knows where each query's box is.
    model.BOX_POSITION = False
    # The box distance is relative to the object's size, not to the tile's.
    model.RELATIVE_BOX_LOSS = False
    # Extra queries per image, in training only, that learn to denoise jittered labels.
    model.NOISY_QUERIES = 0
    # The weight of the loss on fronts, under MODEL.HEADING.
    model.HEADING_WEIGHT = 2.0
