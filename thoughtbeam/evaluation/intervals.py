"""95% confidence intervals of a mean over questions."""

from collections.abc import Mapping, Sequence

import numpy as np

from thoughtbeam.schema.base import StrictModel

_RESAMPLE_COUNT = 10_000
_BATCH_SIZE = 100

Interval = tuple[float, float]


class Estimate(StrictModel):
    mean: float
    interval: Interval


def bootstrap_interval(values: Sequence[float] | np.ndarray) -> Interval:
    """Return the percentile bootstrap interval of the mean of `values` that have no known bounds."""
    distinct_values, counts = np.unique(values, return_counts=True)
    rng = np.random.default_rng(0)
    sums = [
        rng.multinomial(len(values), counts / len(values), _BATCH_SIZE) @ distinct_values
        for _ in range(_RESAMPLE_COUNT // _BATCH_SIZE)
    ]
    low, high = np.percentile(sums, [2.5, 97.5]) / len(values)
    return float(low), float(high)


def estimate_bounded_mean(values: np.ndarray, minimum: float = 0, maximum: float = 1) -> Estimate:
    """Estimate the mean of `values` that lie between `minimum` and `maximum`.

    This is a Bayesian bootstrap with one extra observation, at `minimum` for the lower limit and at
    `maximum` for the upper, so it has a width even if all values are equal. For values of 0 and 1 it
    is the Clopper-Pearson interval.
    """
    distinct_values, counts = np.unique(values, return_counts=True)
    rng = np.random.default_rng(0)
    extremes = np.array([[*distinct_values, minimum], [*distinct_values, maximum]]).T
    means = np.concatenate(
        [rng.dirichlet([*counts, 1], _BATCH_SIZE) @ extremes for _ in range(_RESAMPLE_COUNT // _BATCH_SIZE)]
    )
    limits = [np.percentile(means[:, 0], 2.5), np.percentile(means[:, 1], 97.5)]
    low, high = np.round(limits, 12)  # The weights sum to 1 only within rounding error.
    return Estimate(mean=values.mean(), interval=(low, high))


def compute_paired_differences(accuracies: Mapping[str, np.ndarray], key: str) -> dict[str, Estimate]:
    """Estimate how far the accuracy of `key` exceeds that of each other key, paired by question."""
    return {
        other_key: estimate_bounded_mean(accuracies[key] - accuracies[other_key], -1, 1)
        for other_key in accuracies
        if other_key != key
    }
