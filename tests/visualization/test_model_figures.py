import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from aerodet import api
from aerodet.data.catalog import to_instances
from aerodet.data.generated import generate_scene
from aerodet.engine.torch_backend import build_predictor
from aerodet.errors import AerodetError
from aerodet.geometry import Objects
from aerodet.modeling.assignment import identity_shift
from aerodet.modeling.structures import Matches
from aerodet.ops.pyramid import Pyramid
from aerodet.ops.roi_align import roi_align_plain
from aerodet.visualization.model_figures import Drawer, FigureView, Sample, inputs_of
from igoformer.figures import matched_queries, roi_crop, rotated_correlations
from qodetr.figures import anchors_by_layer
from tests.models import tiny_config, tiny_model

CLASSES = ["boat", "truck", "wagon"]


def predictor(name, classes=CLASSES, **more):
    more |= {"TILES__SIZE": 96, "TILES__OVERLAP": 32, "TEST__MIN_SCORE": 0}
    return build_predictor(
        tiny_config(name, **more), tiny_model(name, True, **more).eval(), classes
    )


def sample(oriented=True):
    pixels, objects = generate_scene(np.random.default_rng(0), 160, 128, 12)
    instances = to_instances(objects, CLASSES, (128, 160), oriented)
    return Sample("a", pixels, objects, instances, True)


@pytest.mark.parametrize(
    ("name", "labelled", "figures"),
    [
        ("igoformer-small", True, ["correlations", "matching"]),
        ("qodetr-small", False, ["anchors"]),
    ],
)
def test_a_model_gets_the_figures_that_suit_it(
    aerodet_command, scenes, tmp_path, monkeypatch, name, labelled, figures
):
    monkeypatch.setattr(api, "load", lambda *_: predictor(name, ["boat", "truck", r"$\frac$"]))
    image, labels = scenes / "val/images/scene000.tif", ["--labels", scenes / "val"] * labelled
    aerodet_command(
        "visualize", image, "--model", "m", *labels, "--min-score", 0, "--out", tmp_path
    )
    expected = [f"scene000.{figure}.png" for figure in figures] + ["scene000.png"]
    assert sorted(path.name for path in tmp_path.iterdir()) == expected


def test_evaluate_writes_the_report_with_crops(aerodet_command, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "load", lambda *_: predictor("qodetr-small"))
    aerodet_command("evaluate", "m", scenes, "--report", tmp_path)
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()


def test_a_figure_that_the_model_lacks_is_refused():
    plain = predictor("igoformer-small", MODEL__IGOFORMER__INTERACTIONS=("MDI",))
    with pytest.raises(AerodetError, match="It has: detections, matching"):
        api.view(plain, figures=["correlations"])


def test_the_tile_with_the_most_objects_is_drawn(tmp_path, caplog):
    Image.new("RGB", (224, 96)).save(image := tmp_path / "a.png")
    labels = Objects.from_boxes([(x, 40, 10, 6, 0) for x in (20, 180, 200)], "Boat")
    seen = []
    drawer = Drawer(lambda tile: seen.append(tile) or Figure((1, 1)))
    view = FigureView(predictor("qodetr-small"), "m", {"f": drawer})
    assert view.write_figures(image, tmp_path / "b", labels, labels[:1]) == [tmp_path / "b.f.png"]
    assert seen[0].name == "a.png, tile at 128, 0"
    assert seen[0].objects.boxes[:, 0].tolist() == [52, 72]
    assert not view.write_figures(image, tmp_path / "b", None, Objects.empty())
    assert "no detection" in caplog.text


@torch.no_grad()
def test_the_trajectories_are_those_that_training_matches(events):
    settings = {"MODEL__IGOFORMER__NUM_STAGES": 4, "MODEL__IGOFORMER__MATCHING__SMOOTHING": "fixed"}
    model, tile = tiny_model("igoformer", True, **settings).eval(), sample()
    for stage in model.decoder.stages:
        stage.deltas.weight *= 5  # so that objects do change their queries
    stages = tile.run(model)
    model.criterion.matched_losses(stages, None, model._targets([{"instances": tile.instances}]))
    queries = torch.from_numpy(matched_queries(model, tile, stages))
    objects = torch.arange(queries.shape[2]).expand_as(queries[0])
    logged = [events.latest()[name][0] for name in ("identity_shift_stagewise", "identity_shift")]
    assert [identity_shift(Matches(part, objects)) for part in queries] == logged
    assert logged[0] != logged[1]


@torch.no_grad()
def test_the_unrotated_correlations_are_the_models_own():
    model, tile = tiny_model("igoformer", True).eval(), sample()
    iga = model.decoder.stages[-1].cross_attention.steps[-1]
    with inputs_of(iga) as given:
        queries = matched_queries(model, tile, tile.run(model))[1, -1]
    chosen, _, maps = rotated_correlations(model, tile)
    own = iga.correlations(given[0])[queries[chosen]].mean(1)
    np.testing.assert_allclose(maps[:, 0].reshape(own.shape), own, atol=1e-5)
    assert np.abs(maps[:, 1] - maps[:, 0]).max() > 1e-4
    assert not iga._forward_pre_hooks


def test_the_crop_is_laid_out_like_the_pooled_features():
    rows, columns = np.mgrid[:100, :100]
    pixels, box = np.dstack([2 * rows, 2 * columns, rows]).astype(np.uint8), [50, 45, 60, 30, 35.0]
    pyramid = Pyramid([torch.from_numpy(pixels).permute(2, 0, 1)[None].float()], [1])
    pooled = roi_align_plain(pyramid, torch.tensor([[box]]), 7).view(7, 7, 3)
    crop = roi_crop(pixels, np.array(box)).reshape(7, 16, 7, 16, 3).mean((1, 3))
    np.testing.assert_allclose(crop, pooled, atol=0.5)


@torch.no_grad()
def test_the_anchors_are_those_that_each_layer_starts_from():
    model = tiny_model("qodetr", True).eval()
    first, second = model.decoder.layers
    with inputs_of(first) as one, inputs_of(second) as two:
        anchors, _ = anchors_by_layer(model, sample(oriented=False))
    for corners, (_, _, boxes, memory, _) in zip(anchors, (one, two), strict=False):
        centres = (corners[:, :2] + corners[:, 2:]) / 2
        np.testing.assert_allclose(centres, (boxes[..., :2] * memory.canvas)[0], atol=1e-3)


def test_a_figure_is_at_the_scale_that_the_model_sees(tmp_path):
    Image.new("RGB", (224, 96)).save(image := tmp_path / "a.png")
    labels, seen = Objects.from_boxes([(10, 12, 10, 6, 0)], "boat"), []
    drawer = Drawer(lambda tile: seen.append(tile) or Figure((1, 1)))
    view = FigureView(predictor("qodetr-small", INPUT__SCALE=2), "m", {"f": drawer})
    view.write_figures(image, tmp_path / "b", labels, labels)
    assert seen[0].pixels.shape == (96, 96, 3)
    assert seen[0].objects.boxes.tolist() == [[20, 24, 20, 12, 0]]
