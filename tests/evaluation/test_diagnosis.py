import numpy as np
import pytest

from aerodet.evaluation.diagnosis import Curve, Diagnosis
from aerodet.evaluation.protocols import PROTOCOLS
from aerodet.evaluation.scoring import score
from aerodet.geometry import Objects

EVERYWHERE = np.array([True])


def boxes(xs, classes, scores=1.0, difficult=0):
    return Objects.from_boxes([(x, 50, 20, 10, 0) for x in xs], classes, scores, difficult)


@pytest.fixture
def diagnosis():
    """Four hits at 0.5 or more, and one error of each kind."""
    labels = boxes(range(100, 900, 100), list("aaaaaabb"), difficult=[0] * 7 + [1])
    found = [
        *((x, "a", 0.5) for x in (200, 300, 400)),
        (100, "a", 0.95),
        (101, "a", 0.9),  # a duplicate
        (700, "a", 0.8),  # really b
        (510, "a", 0.7),  # badly placed
        (950, "b", 0.6),  # background
        (800, "b", 0.6),  # on a difficult object
        *((1000 + 50 * n, "a", 0.2) for n in range(9)),
        (600, "a", 0.1),
    ]
    detections = {"x": boxes(*zip(*found, strict=True))}
    return Diagnosis(score({"x": labels}, detections, ["a", "b"], PROTOCOLS["default"]))


def test_the_best_threshold_and_its_confusions(diagnosis):
    assert diagnosis.threshold == 0.5
    assert diagnosis.overall.f1.max() == pytest.approx(2 * 4 / (8 + 7))
    assert diagnosis.curves["b"].best is None
    assert diagnosis.confusions().tolist() == [[4, 0, 2], [1, 0, 0], [2, 1, 0]]


def test_each_mistake_says_what_went_wrong(diagnosis):
    assert [mistake.reason for mistake in diagnosis.worst_false_positives(EVERYWHERE, 9)] == [
        "a duplicate",
        "nothing is labelled here",
        "on a label of b, IoU 1.00",
        "badly placed, IoU 0.33",
    ]
    assert [(m.box.boxes[0, 0], m.reason) for m in diagnosis.worst_misses(EVERYWHERE, 9)] == [
        (500, "missed at any threshold"),
        (700, "missed at any threshold"),
        (600, "detected only at confidence 0.1"),
    ]
    assert not diagnosis.worst_misses(~EVERYWHERE, 9)


def test_no_threshold_parts_equal_scores():
    curve = Curve.of(np.array([0.5, 0.9, 0.5]), np.array([True, True, False]), 2)
    np.testing.assert_allclose(curve, [[0.9, 0.5], [1, 2 / 3], [0.5, 1]])


@pytest.mark.parametrize("upright", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
def test_it_agrees_with_scoring_only_the_kept_detections(protocol, upright):
    rng, classes, labels, found = np.random.default_rng(0), list("abc"), {}, {}
    for image in "xyz":
        truth = rng.uniform([0, 0, 10, 6, -90], [90, 90, 40, 20, 90], (30, 5))
        names = rng.choice(classes, 30)
        labels[image] = Objects.from_boxes(truth, names, difficult=rng.random(30) < 0.1)
        guesses = np.where(rng.random(60) < 0.7, np.tile(names, 2), rng.choice(classes, 60))
        moved = np.tile(truth, (2, 1)) + rng.normal(0, 1.2, (60, 5))
        found[image] = Objects.from_boxes(moved, guesses, rng.random(60).round(1))
    report = score(labels, found, classes, protocol, upright=upright)
    diagnosis = Diagnosis(report)
    kept = {image: part[part.scores >= diagnosis.threshold] for image, part in found.items()}
    matcher = score(labels, kept, classes, protocol, upright=upright).matcher
    outcome, table = matcher.match(0.5), diagnosis.confusions()

    assert table.sum(1)[:3].tolist() == [row.objects for row in report.classes.values()]
    assert table.sum(0)[:3].tolist() == [outcome.counted[rows].sum() for rows in matcher.rows]
    assert table.diagonal()[:3].tolist() == [outcome.hit[rows].sum() for rows in matcher.rows]
    assert table[:3, :3].sum() > table.trace()
    for size in diagnosis.sizes() if protocol.sizes else ():
        assert size.mean == report.mean(f"AP_{size.band.name}")
