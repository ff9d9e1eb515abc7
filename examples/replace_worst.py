"""A custom method that declares an option, prunes and forks. Register it in the service's settings:

policies:
  replace-worst: examples.replace_worst:ReplaceWorst

A request then selects it with `--method replace-worst:margin=0.2`.
"""

from typing import ClassVar

from pydantic import Field

from thoughtbeam.policies import MethodOptions, Policy
from thoughtbeam.policies.events import Action, Fork, Prune, RoundClosed


class ReplaceWorstOptions(MethodOptions):
    margin: float = Field(0.1, gt=0)
    """The minimum score difference between the best and the worst trace for a replacement."""


class ReplaceWorst(Policy):
    """In each round, replaces the lowest-scoring trace with a fork of the highest-scoring one."""

    options_model = ReplaceWorstOptions
    method_options: ReplaceWorstOptions
    # These are options of built-in methods. A policy that takes `interval` receives rounds.
    options = frozenset({"interval", "vote"})
    defaults: ClassVar = {"vote": "score"}

    def on_round(self, event: RoundClosed) -> list[Action]:
        scored_traces = [standing for standing in event.cut if standing.score is not None]
        parents = [standing for standing in scored_traces if standing.forkable]
        if not parents:
            return []
        best = max(parents, key=lambda standing: standing.score)
        worst = min(scored_traces, key=lambda standing: standing.score)
        if best.score - worst.score < self.method_options.margin:
            return []
        # At most `traces` traces may run at once, so each fork needs a prune.
        return [Prune(worst.trace), Fork(best.trace)]
