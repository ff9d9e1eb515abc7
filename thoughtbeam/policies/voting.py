"""Groups the answers of completed traces, and counts their votes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import fsum
from typing import NamedTuple

from thoughtbeam.policies.events import Finished
from thoughtbeam.policies.scores import rank_by_score
from thoughtbeam.schema.results import Vote


class Candidate(NamedTuple):
    vote: Vote
    group: str | None
    """The group that `resolve_groups` gives to its traces' keys."""

    @property
    def best_trace(self) -> int:
        return self.vote.traces[0]


def resolve_groups(keys: Iterable[str | None]) -> list[str | None]:
    """Return the vote group of each key (`Finished.group`), independently of the order of `keys`.

    A key is a value followed by tab-separated qualifiers, such as its unit. An answer that omits a qualifier
    takes the most frequent one among the answers of its value, and keeps none if that is a tie. So `3` votes
    with `3 hours` or with `3 minutes`, and never joins the two.
    """
    keys = list(keys)
    qualified_keys = Counter(key for key in keys if key and "\t" in key)
    if not qualified_keys:
        return keys
    counts: dict[str, dict[int, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for key, count in qualified_keys.items():
        fields = key.split("\t")
        for index, field in enumerate(fields):
            if field:
                counts[fields[0]][index][field] += count

    def fill_qualifiers(key: str) -> str:
        fields = dict(enumerate(key.split("\t")))
        for index, field_counts in counts[fields[0]].items():
            (most_frequent, count), *others = field_counts.most_common(2)
            if not fields.get(index) and not (others and others[0][1] == count):
                fields[index] = most_frequent
        return "\t".join(fields.get(index, "") for index in range(max(fields) + 1))

    groups = {key: key and fill_qualifiers(key) for key in set(keys)}
    return [groups[key] for key in keys]


def count_votes(completed: Sequence[Finished], weights: Sequence[float | None]) -> list[Candidate]:
    """Return the candidates by descending weight. Ties go to the higher count, then to the best trace."""
    standings = rank_by_score([trace.standing for trace in completed])
    ranks = {standing.trace: rank for rank, standing in enumerate(standings)}
    voters = zip(completed, weights, resolve_groups(trace.group for trace in completed), strict=True)
    members_by_group = defaultdict(list)
    for trace, weight, group in sorted(voters, key=lambda voter: ranks[voter[0].standing.trace]):
        if trace.answer is not None and weight is not None:
            weight *= 1 if trace.verifier_score is None else trace.verifier_score
            members_by_group[group].append((trace.standing.trace, trace.answer, weight))
    candidates = []
    for group, members in members_by_group.items():
        _, answer, _ = members[0]
        vote = Vote(
            answer=answer,
            weight=fsum(weight for *_, weight in members),
            count=len(members),
            traces=[trace_id for trace_id, *_ in members],
        )
        candidates.append(Candidate(vote, group))
    return sorted(candidates, key=lambda candidate: (-candidate.vote.weight, -candidate.vote.count))


def compute_vote_margin(candidates: Sequence[Candidate]) -> float:
    """Return the weight by which the first candidate leads the second."""
    first, second, *_ = [*(candidate.vote.weight for candidate in candidates), 0, 0]
    return first - second
