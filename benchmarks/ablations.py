"""`auto` with each of its parts removed in turn. Register them as `policies` to run them live."""

from typing import Any

from thoughtbeam.policies import Auto, Policy
from thoughtbeam.policies.auto import compute_initial_lead
from thoughtbeam.policies.events import Action, Finished
from thoughtbeam.policies.voting import Candidate, compute_vote_margin


class AlwaysHard(Auto):
    """It replaces every trace that ends, even while all agree."""

    def begin(self) -> list[Action]:
        self._is_hard = True
        return super().begin()


class NoWidening(Auto):
    """It runs only its first traces."""

    def _count_vacancies(self) -> int:
        return 0


class NoLeadDecay(Auto):
    """It requires a constant lead, of two thirds of the initial one."""

    def find_stop_reason(self, candidates: list[Candidate]) -> str | None:
        if not candidates:
            return super().find_stop_reason(candidates)
        has_lead = compute_vote_margin(candidates) >= 2 / 3 * compute_initial_lead(self.horizon)
        return "consensus" if has_lead and candidates[0].vote.count > 1 else None


class NoSecondVote(Auto):
    def find_stop_reason(self, candidates: list[Candidate]) -> str | None:
        repeated = [item._replace(vote=item.vote.model_copy(update={"count": 2})) for item in candidates]
        return super().find_stop_reason(repeated)


class NoRelativeDiscount(Auto):
    def discount_relatives(self, voters: list[Finished], weights_by_id: dict[int, float]) -> None:
        pass


ABLATION_POLICIES: dict[str, type[Policy]] = {
    policy_class.__name__: policy_class
    for policy_class in (AlwaysHard, NoWidening, NoLeadDecay, NoSecondVote)
}
REPLAYED_ABLATIONS: dict[str, dict[str, Any]] = {
    **{name: {"method": name} for name in ABLATION_POLICIES},
    "NoLengthWeight": {"length_weight": 0},
    "NoScoreWeight": {"score_weight": 0},
    "NoPruning": {"floor": 0},
}
"""The options that remove each part that recorded traces can exercise."""
