"""Selects among candidate rules without following the noise of a few questions."""

from collections.abc import Sequence

import numpy as np


def select_candidate(accuracies: Sequence[np.ndarray]) -> int:
    """Return the index of the candidate with the greatest gain over the first, less one standard error.

    Each of `accuracies` has a value for each question. The first candidate is the default, and wins a tie.
    """
    gains = np.array(accuracies) - accuracies[0]
    return int(np.argmax(gains.mean(1) - gains.std(1) / np.sqrt(max(1, gains.shape[1] - 1))))
