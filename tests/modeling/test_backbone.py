import pytest
import timm
import torch
from safetensors.torch import save_file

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
    ]:
        with pytest.raises(AerodetError, match=message):
            TimmBackbone(**options)
