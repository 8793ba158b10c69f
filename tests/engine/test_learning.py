"""Each detector learns: from the labels' files, through training and the model file, to a score."""

import pytest

from aerodet import api


@pytest.mark.parametrize("name", ["igoformer-small", "qodetr-small"])
def test_a_detector_overfits_a_few_tiles(overfitted, few_tiles, name):
    report = api.evaluate(api.load(overfitted(name), "cpu"), few_tiles / "val")
    assert report.mean("ap50") > 0.95
    assert report.mean("ap75") > 0.8
    assert report.count.found == report.count.true == 6
    if name == "igoformer-small":
        assert report.mean("angle_error") < 5
