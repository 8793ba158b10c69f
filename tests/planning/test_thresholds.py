from dataclasses import replace

import numpy as np
import pytest

from aerodet.evaluation.protocols import get_protocol
from aerodet.evaluation.scoring import score
from aerodet.geometry import Objects
from aerodet.inference.predictor import without_duplicates
from aerodet.planning.model_made import chained_error
from aerodet.planning.thresholds import calibrate, duplicate_ious
from tests.planning.ground import lattice

TRUTH = lattice(0, 0, 400, 200)
ELSEWHERE = lattice(0, 300, 400, 500)


def scored(objects, scores):
    return replace(objects, scores=np.broadcast_to(scores, len(objects)).astype(float))


def fit(truth, *detections, ious=(0.7,)):
    found, classes = Objects.concatenate(detections), sorted(set(truth.classes.tolist()))

    def report(iou):
        return score(
            {"a": truth}, {"a": without_duplicates(found, iou)}, classes, get_protocol("default")
        )

    return calibrate(report, ious)


def test_a_threshold_lands_between_the_middle_of_a_gap_and_the_usual_one():
    result = fit(TRUTH, scored(TRUTH, 0.8), scored(ELSEWHERE, 0.2))
    assert result.thresholds == {"ship": 0.45}  # (50 * 0.5 + 25 * 0.35) / 75
    assert (result.hits, result.false_positives, result.misses) == (50, 0, 0)
    # One false positive and one miss are assumed: 1.96 * sqrt(2) / 50 on a log scale.
    assert result.count_error == pytest.approx(np.exp([-0.0554, 0.0554]) - 1, abs=1e-3)
    # Any threshold above the false positives and up to the hits gives that count.
    assert result.threshold_range == pytest.approx((0.5, 0.8 / 0.45), abs=2e-3)


@pytest.mark.parametrize(("right", "wrong"), [(0.1, 0.02), (0.95, 0.85)])
def test_a_model_with_unusual_confidences_still_counts_right(right, wrong):
    spread = np.linspace(0, 0.01, 50)
    result = fit(TRUTH, scored(TRUTH, right + spread), scored(ELSEWHERE, wrong + spread))
    assert (result.hits, result.false_positives) == (50, 0)


def test_each_class_gets_its_own_threshold():
    cars, other = (lattice(500, y, 900, y + 200, name="car") for y in (0, 300))
    parts = scored(TRUTH, 0.9), scored(ELSEWHERE, 0.5), scored(cars, 0.4), scored(other, 0.1)
    result = fit(Objects.concatenate([TRUTH, cars]), *parts)
    assert (result.hits, result.false_positives) == (100, 0)


def test_nms_is_tightened_only_where_it_helps():
    shifted = Objects.from_boxes(TRUTH.boxes * [1, 1, 0.45, 1, 1], "ship")
    spread = np.linspace(0.4, 0.9, 50)
    parts = scored(TRUTH, spread), scored(shifted, spread - 0.01)
    assert fit(TRUTH, *parts, ious=(0.7, 0.5, 0.4)).duplicate_iou == 0.4
    crowded = Objects.concatenate([TRUTH, shifted])
    assert duplicate_ious([crowded]) == [0.7, 0.5]
    assert fit(crowded, *parts, ious=(0.7, 0.4)).duplicate_iou == 0.7


def test_the_interval_covers_the_error_on_new_data():
    rng, covered = np.random.default_rng(0), 0
    new_hits, new_alarms = rng.beta(5, 3, 20_000), rng.beta(2, 6, 20_000)
    for _ in range(60):
        result = fit(
            TRUTH, scored(TRUTH, rng.beta(5, 3, 50)), scored(ELSEWHERE, rng.beta(2, 6, 50))
        )
        threshold, (low, high) = result.thresholds["ship"], result.count_error
        covered += (
            low < (new_hits >= threshold).mean() + (new_alarms >= threshold).mean() - 1 < high
        )
    assert covered >= 54


def test_a_model_that_finds_nothing_gets_no_thresholds():
    result = fit(TRUTH, scored(ELSEWHERE, 0.4))
    assert not result.is_usable and "TEST.THRESHOLDS" not in result.settings()
    assert "0 of the 50" in str(result)


def test_the_errors_of_a_map_and_against_it_add_in_quadrature():
    against, of_map = np.expm1([-0.3, 0.3]), np.expm1([-0.3, 0.5]).tolist()
    assert chained_error(against, of_map) == pytest.approx(np.expm1([-0.4, 0.6]), abs=1e-3)
