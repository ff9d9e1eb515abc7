import numpy as np

from thoughtbeam.training.selection import select_candidate


def test_small_consistent_gain_beats_a_larger_gain_from_one_question():
    default = np.full(10, 0.5)
    lucky = default + 0.5 * np.eye(10)[0] - 0.01
    assert select_candidate([default, lucky, default.copy()]) == 0
    assert select_candidate([default, lucky, default + 0.01]) == 2
