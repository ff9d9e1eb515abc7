from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thoughtbeam.answers import same
from thoughtbeam.answers.equality import compute_key
from thoughtbeam.evaluation.pools import RecordedTrace, build_pool
from thoughtbeam.policies.adaptive_consistency import AdaptiveConsistency
from thoughtbeam.policies.events import Finish, Finished, Standing, Start
from thoughtbeam.policies.voting import count_votes
from thoughtbeam.schema.options import SearchSettings

ANSWERS = ["3", "3.0", "3 hours", "3 h", "3 minutes", "x=3", "y=3", "x=3 hours", "4", "4 hours", None]


def make_finished(trace_id, answer, score=1.0, token_count=1):
    return Finished(Standing(trace_id, token_count, score), False, answer, answer and compute_key(answer))


def count_by_score(completed):
    return count_votes(completed, [trace.standing.score for trace in completed])


def get_groups(*answers):
    candidates = count_by_score([make_finished(*pair) for pair in enumerate(answers)])
    return sorted(sorted(candidate.vote.traces) for candidate in candidates)


def test_weight_beats_count_and_best_trace_gives_answer_text():
    traces = [(0, "a", 0.1), (1, "A", 0.2), (2, "b", 0.9), (3, None, 1.0)]
    winner, loser = count_by_score([make_finished(*trace) for trace in traces])
    assert (winner.vote.answer, winner.best_trace) == ("b", 2)
    assert (loser.vote.answer, loser.vote.count, loser.best_trace) == ("A", 2, 1)


def test_bare_value_joins_most_frequent_unit():
    assert get_groups("3", "3 hours", "4 minutes") == [[0, 1], [2]]
    assert get_groups("3", "3 minutes", "3 hours", "3 h") == [[0, 2, 3], [1]]
    assert get_groups("3", "x=3", "3 hours") == [[0, 1, 2]]


def test_bare_value_joins_neither_of_tied_units():
    assert get_groups("3", "3 minutes", "3 hours") == [[0], [1], [2]]


@given(st.lists(st.tuples(st.sampled_from(ANSWERS), st.sampled_from([0.1, 0.2, 0.3]))), st.randoms())
def test_groups_do_not_depend_on_arrival_order(traces, rng):
    completed = [make_finished(trace_id, *trace) for trace_id, trace in enumerate(traces)]
    candidates = count_by_score(completed)
    assert candidates == count_by_score(rng.sample(completed, len(completed)))
    total_weight = sum(score for answer, score in traces if answer)
    assert sum(candidate.vote.weight for candidate in candidates) == pytest.approx(total_weight)
    for candidate in candidates:
        assert all(same(traces[a][0], traces[b][0]) for a, b in combinations(candidate.vote.traces, 2))


@pytest.mark.parametrize(("first_answer", "expected"), [("3", Finish("consensus")), ("3 minutes", Start())])
def test_adaptive_consistency_counts_resolved_groups(first_answer, expected):
    policy = AdaptiveConsistency(SearchSettings.model_construct(traces=10, consensus=0.9))
    actions = [policy.handle(make_finished(*pair)) for pair in enumerate([first_answer, "3 hours", "3 h"])]
    assert actions[-1] == [expected]


def test_pool_grades_with_units():
    answers = ["3", "3 h", "3 minutes", None]
    pool = build_pool("3 hours", [RecordedTrace(tokens=1, answer=answer) for answer in answers])
    assert list(map(pool.is_correct, answers)) == [True, True, False, False]


def test_verifier_score_multiplies_the_weight():
    completed = [
        replace(make_finished(trace_id, answer), verifier_score=score)
        for trace_id, (answer, score) in enumerate([("1", 0.25), ("1", 0.25), ("2", 0.75)])
    ]
    votes = [candidate.vote for candidate in count_votes(completed, [2.0] * 3)]
    assert [(vote.answer, vote.weight) for vote in votes] == [("2", 1.5), ("1", 1.0)]
