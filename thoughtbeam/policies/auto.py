"""Auto: start few traces, add more in a tournament on a hard question, and stop on a settled vote."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any, ClassVar

from thoughtbeam.policies.events import Action, Finish, Finished, Fork, Prune, RoundClosed, Standing, Start
from thoughtbeam.policies.options import MethodOptions, SearchContext
from thoughtbeam.policies.policy import Policy
from thoughtbeam.policies.scores import impute_scores, rank_by_score
from thoughtbeam.policies.voting import Candidate, compute_vote_margin, count_votes
from thoughtbeam.schema.base import declare_option
from thoughtbeam.schema.options import EFFORT_SCALES, MAX_TRACES, SearchSettings

_MIN_SCORE = 1e-6
_MAX_SCORE_FACTOR = 4.0
_MAX_LENGTH_RATIO = 2.0  # A very short trace must not outvote several that reason at length.
_UNTUNED_CONCURRENCY = 8


class AutoOptions(MethodOptions):
    horizon: float = declare_option(61, "[Tuned](methods.md#tuning); else 7 √`traces`", 56.0, ge=1, le=1e4)
    """The lead that settles the vote falls from ½ √horizon, to 0 when this many traces have ended."""
    concurrency: int = declare_option(
        62, "Tuned; else 8. At most what fits one engine", _UNTUNED_CONCURRENCY, ge=1, le=MAX_TRACES
    )
    """The traces that run at once. They are replaced only on a hard question."""
    score_weight: float = declare_option(63, "Tuned; else 1 with a validated scorer, or 0", 0.0, ge=0, le=1e3)
    """The power of a trace's score in its vote."""
    reference_score: float | None = declare_option(64, "Tuned; else the voters' mean", None, gt=0)
    """The score at which a trace has one vote."""
    length_weight: float = declare_option(65, "Tuned; else 0.5", 0.5, ge=0, le=10)
    """The power of a trace's length by which its vote is divided."""
    forks: bool = declare_option(66, "Tuned; else on with a validated scorer", False)
    """On a hard question, fill a vacancy with a fork of a trace that scores above average."""
    interval: int = declare_option(33, "", 16, ge=1, lt=2**30)
    warmup: int = declare_option(34, "", 0, ge=0, lt=2**30)
    floor: float | None = declare_option(36, "", None, ge=0)

    @classmethod
    def compute_defaults(cls, context: SearchContext) -> Mapping[str, Any]:
        untuned = {
            "horizon": 7 * context.trace_count**0.5,
            "concurrency": _UNTUNED_CONCURRENCY,
            "score_weight": float(context.scorer_is_validated),
            "forks": context.scorer_is_validated,
            **context.scale_tournament(has_floor=context.scorer_is_validated),
        }
        values = untuned | {name: context.tuned[name] for name in context.tuned.keys() & cls.model_fields}
        return values | {
            "concurrency": min(values["concurrency"], context.max_concurrency),
            "forks": values["forks"] and context.can_fork,
        }


def compute_initial_lead(horizon: float) -> float:
    return horizon**0.5 / 2


def is_vote_settled(lead: Any, leader_count: Any, ended_count: Any, horizon: float) -> Any:
    """The stopping rule, for numbers or for arrays of them.

    The required lead falls because a close vote gains little from more traces. Wrong answers rarely repeat,
    so a second vote is stronger evidence than any weight.
    """
    has_lead = lead >= compute_initial_lead(horizon) * (1 - ended_count / horizon)
    return has_lead & ((leader_count > 1) | (ended_count >= 1.5 * horizon))


def compute_vote_weights(voters: Sequence[Standing], options: AutoOptions) -> list[float]:
    """Return weights that favor high scores and short traces. An average trace weighs about 1."""
    if not voters:
        return []
    lengths = [max(1, voter.inherited_tokens + voter.tokens) for voter in voters]
    median_length = median(lengths)
    length_factors = [
        min(_MAX_LENGTH_RATIO, max(1 / _MAX_LENGTH_RATIO, median_length / length)) ** options.length_weight
        for length in lengths
    ]
    mean_length_factor = fmean(length_factors)
    if not options.score_weight or all(voter.score is None for voter in voters):
        return [factor / mean_length_factor for factor in length_factors]
    scores = [max(score, _MIN_SCORE) for score in impute_scores(voters)]
    reference_score = options.reference_score or fmean(scores)
    max_ratio = _MAX_SCORE_FACTOR ** (1 / max(options.score_weight, 0.01))
    return [
        min(score / reference_score, max_ratio) ** options.score_weight * factor / mean_length_factor
        for score, factor in zip(scores, length_factors, strict=True)
    ]


class Auto(Policy):
    """A question is hard once its first traces disagree, or have all ended without settling the vote."""

    options_model = AutoOptions
    method_options: AutoOptions
    options = frozenset({"effort"})
    defaults: ClassVar = {"effort": "medium"}
    usual_traces = 64
    cpu_traces = 16
    starts_narrow = True

    def __init__(self, settings: SearchSettings) -> None:
        super().__init__(settings)
        self.horizon = self.method_options.horizon * EFFORT_SCALES[settings.effort or "medium"]
        self._is_hard = False
        self._root_ids: list[int] = []  # By trace id.
        self._running_ids: set[int] = set()
        self._parent_ids: set[int] = set()

    @property
    def width(self) -> int:
        return min(self.settings.traces, self.method_options.concurrency)

    @property
    def round_tokens(self) -> int:
        options = self.method_options
        return options.interval if options.floor or options.forks else 0

    @property
    def may_fork(self) -> bool:
        return self.method_options.forks

    @property
    def ended_count(self) -> int:
        return len(self._root_ids) - len(self._running_ids)

    def begin(self) -> list[Action]:
        return [self._start_trace() for _ in range(self.width)]

    def on_finished(self, event: Finished) -> list[Action]:
        self._running_ids.discard(event.standing.trace)
        candidates = count_votes(self.completed, self.weights())
        if stop_reason := self.find_stop_reason(candidates):
            return [Finish(stop_reason)]
        if candidates:
            agreeing_count = candidates[0].vote.count
        else:
            agreeing_count = sum(trace.passed is None for trace in self.completed)
        self._is_hard |= agreeing_count < self.ended_count or not self._running_ids
        if not self._is_hard or (self.may_fork and self._running_ids):  # The next round fills the vacancy.
            return []
        return [self._start_trace() for _ in range(self._count_vacancies())]

    def on_round(self, event: RoundClosed) -> list[Action]:
        if not self._is_hard:
            return []
        options = self.method_options
        ranked = [trace for trace in rank_by_score(event.cut) if trace.score is not None]
        mature = [trace for trace in ranked if trace.tokens >= options.warmup]
        pruned_ids = [trace.trace for trace in mature if (trace.score or 0) < (options.floor or 0)]
        if not self.completed and len(self._root_ids) + len(pruned_ids) > self.settings.traces:
            pruned_ids = []  # They could not be replaced, and the search needs an answer.
        self._running_ids.difference_update(pruned_ids)
        parents = (
            self._select_parents(mature, ranked)[: event.room + len(pruned_ids)] if self.may_fork else []
        )
        actions: list[Action] = list(map(Prune, pruned_ids))
        actions += [self._fork_trace(parent.trace) for parent in parents[: self._count_vacancies()]]
        return actions + [self._start_trace() for _ in range(self._count_vacancies())]

    def find_stop_reason(self, candidates: list[Candidate]) -> str | None:
        if not candidates:  # A request such as a poem has no answer to vote on.
            unanswered_count = sum(trace.passed is None for trace in self.completed)
            is_hopeless = unanswered_count >= max(2, self.width // 2) or self.ended_count >= self.horizon
            return "no_answers" if is_hopeless else None
        lead = compute_vote_margin(candidates)
        if not is_vote_settled(lead, candidates[0].vote.count, self.ended_count, self.horizon):
            return None
        return "consensus" if lead >= compute_initial_lead(self.horizon) / 2 else "no_consensus"

    def weights(self) -> list[float | None]:
        voters = [trace for trace in self.completed if trace.answer is not None]
        weights = compute_vote_weights([voter.standing for voter in voters], self.method_options)
        weights_by_id = {voter.standing.trace: weight for voter, weight in zip(voters, weights, strict=True)}
        if self._parent_ids:
            self.discount_relatives(voters, weights_by_id)
        return [weights_by_id.get(trace.standing.trace) for trace in self.completed]

    def discount_relatives(self, voters: list[Finished], weights_by_id: dict[int, float]) -> None:
        """A fork that repeats a relative's answer counts only for the fraction that it generated itself."""
        counted: set[tuple[int, str | None]] = set()
        for voter in sorted(voters, key=lambda voter: voter.standing.inherited_tokens):
            trace = voter.standing
            if (key := (self._root_ids[trace.trace], voter.group)) in counted:
                weights_by_id[trace.trace] *= trace.tokens / max(1, trace.inherited_tokens + trace.tokens)
            counted.add(key)

    def _select_parents(self, mature: list[Standing], scored: list[Standing]) -> list[Standing]:
        """Return the traces that score above average. Each forks once, so that no root takes every slot."""
        mean_score = fmean(impute_scores([*scored, *(trace.standing for trace in self.completed)]) or [0])
        eligible_ids = self._running_ids - self._parent_ids
        return [
            trace
            for trace in mature
            if trace.forkable and trace.trace in eligible_ids and (trace.score or 0) > mean_score
        ]

    def _count_vacancies(self) -> int:
        return min(self.width - len(self._running_ids), self.settings.traces - len(self._root_ids))

    def _start_trace(self) -> Start:
        self._running_ids.add(len(self._root_ids))
        self._root_ids.append(len(self._root_ids))
        return Start()

    def _fork_trace(self, parent_id: int) -> Fork:
        self._parent_ids.add(parent_id)
        self._running_ids.add(len(self._root_ids))
        self._root_ids.append(self._root_ids[parent_id])
        return Fork(parent_id)
