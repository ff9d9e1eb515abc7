"""Adaptive-Consistency (arXiv 2305.11860): sample one trace at a time until the leader is clear."""

from collections import Counter
from math import comb

from thoughtbeam.policies.events import Action, Finish, Finished, Start
from thoughtbeam.policies.options import ConsensusOptions
from thoughtbeam.policies.policy import Policy
from thoughtbeam.policies.voting import resolve_groups


def compute_leading_probability(first: int, second: int) -> float:
    """Return P(Beta(first + 1, second + 1) > 1/2), which is a binomial tail."""
    trial_count = first + second + 1
    return sum(comb(trial_count, wins) for wins in range(first + 1)) / 2**trial_count


class AdaptiveConsistency(Policy):
    """Runs one trace at a time, because the traces that finish first are a biased sample."""

    options_model = ConsensusOptions
    method_options: ConsensusOptions
    usual_traces = 40  # The paper's limit. One at a time, more traces would take hours.

    @property
    def width(self) -> int:
        return 1

    def on_finished(self, event: Finished) -> list[Action]:
        counts = Counter(resolve_groups(trace.group for trace in self.completed if trace.group is not None))
        first, second, *_ = [*sorted(counts.values(), reverse=True), 0, 0]
        if first and compute_leading_probability(first, second) >= self.method_options.consensus:
            return [Finish("consensus")]
        return [Start()] if event.standing.trace + 1 < self.settings.traces else []
