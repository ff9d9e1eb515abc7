import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from thoughtbeam.policies.scores import update_mean_score


@given(st.lists(st.floats(0, 1), min_size=1), st.booleans())
def test_incremental_score_equals_plain_or_position_weighted_mean(scores, by_position):
    mean_score = 0.0
    for thought_count, score in enumerate(scores):
        mean_score = update_mean_score(mean_score, thought_count, score, by_position)
    assert mean_score == pytest.approx(
        np.average(scores, weights=range(1, len(scores) + 1) if by_position else None)
    )
