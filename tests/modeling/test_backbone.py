import pytest
import timm
import torch
from safetensors.torch import save_file

from aerodet import api
from aerodet.engine.stock import restore_stock_defaults
from aerodet.errors import AerodetError
from aerodet.modeling.backbone import TimmBackbone


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize("name", ["resnet18", "test_resnet", "seresnet18", "resnetblur18"])
def test_weights_from_a_file_give_timms_own_features(tmp_path, name, fold):
    torch.manual_seed(0)
    reference, images = timm.create_model(name, zero_init_last=False), torch.randn(2, 3, 64, 96)
    reference(3 * images + 1)  # moves the norms' statistics off their defaults
    torch.save(reference.eval().state_dict(), path := tmp_path / "weights.pth")
    backbone = TimmBackbone(name=name, weights=str(path), freeze_norms=True, fold_norms=fold)
    expected = reference.forward_features(images)
    torch.testing.assert_close(backbone.train()(images)["res5"], expected, atol=1e-4, rtol=1e-4)
    assert backbone.net.state_dict().keys() <= reference.state_dict().keys()


@pytest.mark.parametrize(
    ("name", "channels"),
    [("resnet50.tv_in1k", 2048), ("swin_tiny_patch4_window7_224.ms_in1k", 768)],
)
def test_the_papers_backbones_take_any_size_and_freeze_their_start(name, channels):
    backbone = TimmBackbone(name=name, freeze_at=2, freeze_norms=True)
    maps = backbone(torch.zeros(1, 3, 32, 96))
    for level, shape in backbone.output_shape().items():
        assert maps[level].shape == (1, shape.channels, 32 // shape.stride, 96 // shape.stride)
    assert maps["res5"].shape[1] == channels
    frozen = {n.split(".")[1] for n, p in backbone.named_parameters() if not p.requires_grad}
    assert frozen in ({"conv1", "layer1"}, {"patch_embed", "layers_0"})


def test_wrong_names_and_weights_get_a_message(tmp_path):
    save_file({"other": torch.zeros(1)}, path := tmp_path / "other.safetensors")
    for options, message in [
        ({"name": "resnet19"}, "timm has no model"),
        ({"name": "test_resnet", "weights": "missing.pth"}, "no such file"),
        ({"name": "test_resnet", "weights": str(path)}, "it lacks conv1"),
        ({"name": "test_resnet", "blocks": 3}, "is for MobileNets"),
        ({"name": "mobilenetv4_conv_small", "blocks": 10}, "at least 11"),
        ({"name": "test_resnet", "stem_channels": 8}, "is for MobileNetV4"),
        ({"name": "mobilenetv4_conv_small", "stem_channels": 33}, "from 0 to 32"),
    ]:
        with pytest.raises(AerodetError, match=message):
            TimmBackbone(**options)


@pytest.mark.parametrize("fold", [False, True])
def test_a_shortened_mobilenet_gives_the_features_of_timms_first_blocks(tmp_path, fold):
    torch.manual_seed(0)
    name, images = "mobilenetv4_conv_small", torch.randn(2, 3, 64, 96)
    reference = timm.create_model(name)
    reference(3 * images + 1)
    torch.save(reference.eval().state_dict(), path := tmp_path / "weights.pth")
    options = {"blocks": 12, "freeze_at": 2, "freeze_norms": True, "fold_norms": fold}
    backbone = TimmBackbone(name=name, weights=str(path), **options)
    expected = reference.bn1(reference.conv_stem(images))
    for block in [block for stage in reference.blocks for block in stage][:12]:
        expected = block(expected)
    torch.testing.assert_close(backbone.train()(images)["res5"], expected, atol=1e-4, rtol=1e-4)
    assert backbone.output_shape()["res5"].channels == expected.shape[1]
    frozen = [n for n, p in backbone.net.named_parameters() if not p.requires_grad]
    assert frozen == ["conv_stem.weight", "blocks.0.0.conv.weight", "blocks.0.1.conv.weight"]


def test_pruning_a_stem_of_repeated_channels_changes_no_feature(tmp_path):
    torch.manual_seed(0)
    name, images = "mobilenetv4_conv_small", torch.randn(2, 3, 64, 96)
    weights = timm.create_model(name).state_dict()
    # Each filter comes twice in a row, so keeping the first half would lose some.
    weights["conv_stem.weight"][1::2] = 3 * weights["conv_stem.weight"][::2]
    torch.save(weights, path := tmp_path / "weights.pth")
    whole, pruned = (
        TimmBackbone(name=name, weights=str(path), stem_channels=count).eval() for count in (0, 16)
    )
    assert pruned.net.conv_stem.weight.shape == (16, 3, 3, 3)
    torch.testing.assert_close(pruned(images), whole(images), atol=1e-4, rtol=1e-4)


IMAGENET = [123.675, 116.28, 103.53]


@pytest.mark.parametrize(
    ("overrides", "stored", "mean"),
    [
        ([], {}, [127.5] * 3),
        (["MODEL.TIMM.NAME", "resnet18.a1_in1k"], {}, IMAGENET),
        (["MODEL.TIMM.WEIGHTS", ""], {}, IMAGENET),
        (["MODEL.PIXEL_MEAN", [9.0] * 3], {}, [9.0] * 3),
        (["MODEL.WEIGHTS", "no_config.pth"], {}, IMAGENET),
        ([], {"MODEL.PIXEL_MEAN": IMAGENET}, IMAGENET),
        (["MODEL.WEIGHTS", "a.safetensors"], {"MODEL.PIXEL_MEAN": [127.5] * 3}, [127.5] * 3),
    ],
)
def test_pixels_are_normalised_as_the_weights_have_learnt(overrides, stored, mean):
    restore_stock_defaults(cfg := api.get_config("igoformer-tiny", overrides), stored)
    assert list(cfg.MODEL.PIXEL_MEAN) == mean
