"""Methods that start all their traces at once, and then only count the vote."""

from typing import ClassVar

from thoughtbeam.policies.options import VoteOptions
from thoughtbeam.policies.policy import Policy


class Majority(Policy):
    """Self-consistency (arXiv 2203.11171)."""

    options_model = VoteOptions


class Single(Policy):
    most_traces = 1


class Step(Majority):
    """STEP (arXiv 2601.09093): when KV memory runs out, the engine evicts the weakest trace permanently."""

    evicts = True
    usual_traces = 64
    defaults: ClassVar = {"vote": "score"}


class ESamp(Majority):
    """ESamp (arXiv 2604.24927): a distiller steers the samples away from what they have already explored."""

    returns_samples = True
    defaults: ClassVar = {"explore": 0.25}
