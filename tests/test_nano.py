"""`igoformer-nano` with its own backbone, from labels of either kind to a map."""

import numpy as np
import pytest

import aerodet
from aerodet.geometry import Objects
from tests.models import NANO, tiny_settings
from tests.planning.ground import lattice, write_site

BRIEF = tiny_settings(
    **NANO, SOLVER__MAX_ITER=2, SOLVER__IMS_PER_BATCH=1, TILES__SIZE=128, TEST__MIN_SCORE=0
)


@pytest.mark.parametrize("oriented", [True, False])
def test_nano_predicts_the_kind_of_box_that_it_was_trained_on(aerodet_command, tmp_path, oriented):
    boxes = lattice(0, 0, 200, 200, 50, (24, 12)).boxes * [1, 1, 1, 1, oriented]
    labels, run = Objects.from_boxes(boxes, "ship"), tmp_path / "run"
    site = write_site(tmp_path / "site", 200, labels, labels)
    printed = aerodet_command("train", site, "--out", run, "--model", "igoformer-nano", *BRIEF)
    assert "Plan for igoformer-nano" in printed

    out = tmp_path / "ships.gpkg"
    aerodet_command("predict", run, site / "ortho.tif", "--min-score", 0, "--out", out)
    assert out.exists()
    fast, plain = (
        aerodet.load(run, overrides=["MODEL.FAST_PATH", path]).predict(site / "ortho.tif", 0)
        for path in (True, False)
    )
    assert len(fast) > 10
    assert np.allclose(np.sin(np.radians(2 * fast.boxes[:, 4])), 0, atol=1e-6) != oriented
    np.testing.assert_allclose(np.sort(fast.scores), np.sort(plain.scores), atol=1e-4)
