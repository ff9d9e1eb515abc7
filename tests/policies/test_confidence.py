import math

import pytest

from thoughtbeam.answers.equality import compute_key
from thoughtbeam.policies.confidence import collect_evidence, estimate_confidence
from thoughtbeam.policies.events import Finished, Standing
from thoughtbeam.policies.voting import count_votes
from thoughtbeam.schema.tuning import CalibrationTerm


def estimate(root_answers, calibration=None, score=0.5):
    ended = [
        (root, Finished(Standing(trace_id, 100, score), False, answer, answer and compute_key(answer)))
        for trace_id, (root, answer) in enumerate(root_answers)
    ]
    winner = count_votes([trace for _, trace in ended], [1.0] * len(ended))[0]
    return estimate_confidence(collect_evidence(ended, winner), calibration or {})


def test_confidence_grows_with_agreement_of_distinct_roots():
    assert estimate([(0, "1")]) == estimate([(0, "1"), (0, "1")]) == pytest.approx(1 / 2)
    assert estimate([(0, "1"), (1, None)]) == pytest.approx(1 / 3)
    assert estimate([(0, "1"), (1, "1")]) == pytest.approx(2 / 3)


def test_confidence_counts_resolved_groups():
    root_answers = zip([0, 1, 2, 3, 2], ["3", "3 hours", "3 h", "3 minutes", "3"], strict=True)
    assert estimate(root_answers) == pytest.approx(3 / 5)


def test_calibration_term_is_clamped_to_its_fitted_range_and_skips_a_missing_score():
    calibration = {
        "score": CalibrationTerm(coefficient=10 * math.log(3), center=0.5, minimum=0.2, maximum=0.6)
    }
    confidences = [estimate([(0, "1")], calibration, score) for score in (0.5, 0.6, 100, None)]
    assert confidences == pytest.approx([1 / 2, 3 / 4, 3 / 4, 1 / 2])
