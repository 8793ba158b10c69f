"""The peer's fast path against Detectron2's own classes, and Detectron2's models in our engine."""

import pytest
import torch
from detectron2.structures import RotatedBoxes

from aerodet import api
from aerodet.engine.model_file import ModelFile
from aerodet.engine.trainer import Trainer
from aerodet.errors import AerodetError
from tests.models import sample, tiny_config, tiny_model

PEER = "baselines/rotated_faster_rcnn_small.yaml"
FEW = {
    "MODEL__ROI_BOX_HEAD__FC_DIM": 16,
    "MODEL__RPN__POST_NMS_TOPK_TRAIN": 30,
    "MODEL__RPN__POST_NMS_TOPK_TEST": 10,
}


@pytest.fixture(scope="module")
def paths():
    # Without suppression and sampling, the two paths have no licence to differ.
    all_of = {"MODEL__RPN__NMS_THRESH": 1.1, "MODEL__RPN__BATCH_SIZE_PER_IMAGE": 10**6}
    fast, plain = (
        tiny_model(PEER, True, MODEL__FAST_PATH=p, **FEW, **all_of) for p in (True, False)
    )
    plain.load_state_dict(fast.state_dict())
    return fast, plain


def test_anchors_get_detectron2s_labels(paths):
    item = sample(paths[0], 6)
    maps = list(paths[0].backbone(torch.zeros(1, 3, 64, 96)).values())
    anchors = paths[0].proposal_generator.anchor_generator(maps)
    ((ours,), (our_boxes,)), ((theirs,), (their_boxes,)) = (
        model.proposal_generator.label_and_sample_anchors(anchors, [item["instances"]])
        for model in paths
    )
    # Anchors that hold an object whole tie for it, and rounding decides which of them count.
    assert (ours != theirs).float().mean() < 0.005
    both = (ours == 1) & (theirs == 1)
    assert both.sum() >= 3
    torch.testing.assert_close(our_boxes[both], their_boxes[both])


def test_an_object_outside_the_image_makes_no_anchor_positive(paths):
    labels = sample(paths[0], 1)["instances"]
    labels.gt_boxes.tensor[:, 0] = 5000
    anchors = [RotatedBoxes(torch.tensor([[8.0, 8, 16, 16, 0], [24, 8, 16, 16, 0]]))]
    (found,), _ = paths[0].proposal_generator.label_and_sample_anchors(anchors, [labels])
    assert found.tolist() == [0, 0]


def test_pooling_equals_detectron2s(paths):
    torch.manual_seed(0)
    maps = [torch.randn(2, 5, 64 >> n, 64 >> n) for n in range(4)]
    scale = torch.tensor([256, 256, 400, 400, 90])
    boxes = [RotatedBoxes(torch.rand(count, 5) * scale) for count in (9, 4)]
    pooled = (model.roi_heads.box_pooler(maps, boxes) for model in paths)
    torch.testing.assert_close(*pooled, atol=1e-3, rtol=0)


STOCK = {
    "MODEL__META_ARCHITECTURE": "GeneralizedRCNN",
    "MODEL__ORIENTED": False,
    "MODEL__ANCHOR_GENERATOR__NAME": "DefaultAnchorGenerator",
    "MODEL__PROPOSAL_GENERATOR__NAME": "RPN",
    "MODEL__ROI_HEADS__NAME": "StandardROIHeads",
    "MODEL__ROI_BOX_HEAD__POOLER_TYPE": "ROIAlignV2",
    "MODEL__RPN__BBOX_REG_WEIGHTS": [1] * 4,
    "MODEL__ROI_BOX_HEAD__BBOX_REG_WEIGHTS": [1] * 4,
}


@pytest.mark.parametrize("settings", [{"MODEL__PRECISION": "bf16"}, STOCK])
def test_it_trains_saves_and_scores_like_our_models(scenes, tmp_path, settings):
    short = {"SOLVER__MAX_ITER": 2, "SOLVER__IMS_PER_BATCH": 2, "OUTPUT_DIR": str(tmp_path)}
    cfg = tiny_config(PEER, **FEW | short | settings)
    api.use_folder(cfg, scenes)
    (report,) = Trainer(cfg).train().values()
    loaded = api.load(tmp_path, "cpu", ["MODEL.PRECISION", cfg.MODEL.PRECISION])
    assert loaded.backend.model.roi_heads.num_classes == 3
    assert sum(row.detections for row in report.classes.values()) > 0
    assert api.evaluate(loaded, scenes).classes == report.classes
    with pytest.raises(AerodetError, match="cannot be fine-tuned"):
        ModelFile.open(tmp_path).load_into(loaded.backend.model, {0: 1})


def test_detectron2s_own_operators_train_in_bf16(events):
    model = tiny_model(PEER, MODEL__FAST_PATH=False, MODEL__PRECISION="bf16", **FEW)
    assert sum(model([sample(model, 3)]).values()).isfinite()
