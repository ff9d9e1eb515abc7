import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.settings import make_search_settings
from thoughtbeam.policies import Auto
from thoughtbeam.policies.auto import AutoOptions, compute_vote_weights
from thoughtbeam.policies.events import Finish, Finished, Fork, Prune, RoundClosed, Standing, Start

TOURNAMENT = {"forks": True, "floor": 0.2, "warmup": 50, "concurrency": 4}


def make_policy(**options):
    return Auto(make_search_settings(**{"traces": 64, "horizon": 36, **options}))


def make_finished(trace_id, answer, tokens=100, inherited_tokens=0):
    key = None if answer in ("truncated", "failed") else answer
    standing = Standing(trace_id, tokens, 0.5, inherited_tokens=inherited_tokens)
    return Finished(standing, answer == "truncated", key, key, False if answer == "failed" else None)


def run_policy(answers, **options):
    """Return the number of running traces after each answer, and the stop reason."""
    policy = make_policy(**options)
    running_counts = [len(policy.begin())]
    for trace, answer in enumerate(answers):
        actions = policy.handle(make_finished(trace, answer))
        if actions and isinstance(actions[0], Finish):
            return running_counts, actions[0].reason
        running_counts.append(running_counts[-1] - 1 + actions.count(Start()))
        if not running_counts[-1]:
            break
    return running_counts, None


def start_tournament():
    """Return a policy whose first two traces disagreed, and whose traces 2 to 5 are running."""
    policy = make_policy(**TOURNAMENT)
    policy.begin()
    assert policy.handle(make_finished(0, "a")) == []
    assert policy.handle(make_finished(1, "b")) == []
    assert policy.handle(RoundClosed([], 0)) == [Start()] * 2
    return policy


def test_unanimous_answers_stop_without_more_traces():
    assert run_policy("a" * 64) == ([8, 7, 6], "consensus")


def test_ended_traces_are_replaced_from_the_first_disagreement():
    assert run_policy("abaaa") == ([8, 7, 8, 8, 8], "consensus")


def test_unanimous_first_traces_that_do_not_settle_the_vote_are_replaced():
    assert run_policy("a" * 64, horizon=256, concurrency=4)[0][:5] == [4, 3, 2, 1, 4]


def test_effort_scales_the_required_lead():
    assert [len(run_policy("a" * 64, effort=effort)[0]) for effort in ("low", "medium", "high")] == [2, 3, 5]


def test_tied_vote_stops_earlier_than_scattered_vote():
    tied, scattered = run_policy("ab" * 32), run_policy(map(str, range(64)))
    assert (len(tied[0]), tied[1]) == (25, "no_consensus")
    assert (len(scattered[0]), scattered[1]) == (54, "no_consensus")


def test_missing_answers_stop_search_earlier_than_truncated_or_failed_traces():
    assert run_policy([None] * 64) == ([8, 7, 6, 5], "no_answers")
    assert len(run_policy(["truncated"] * 64)[0]) == len(run_policy(["failed"] * 64)[0]) == 36


def test_no_tournament_until_the_question_is_hard():
    policy = make_policy(**TOURNAMENT)
    policy.begin()
    assert policy.handle(RoundClosed([Standing(0, 90, 0.9, True), Standing(1, 90, 0.1, True)], 9)) == []
    assert (policy.round_tokens, make_policy().round_tokens) == (16, 0)


def test_tournament_prunes_below_the_floor_and_forks_each_strong_trace_once():
    policy = start_tournament()
    cut = [
        Standing(2, 90, 0.9, True),
        Standing(3, 90, 0.1, True),
        Standing(4, 90, 0.15),
        Standing(5, 10, 0.1),
    ]
    assert policy.handle(RoundClosed(cut, 0)) == [Prune(4), Prune(3), Fork(2), Start()]
    assert policy.handle(make_finished(5, "c")) == []
    cut = [Standing(2, 106, 0.9, True), Standing(6, 16, 0.9, True), Standing(7, 16, 0.5)]
    assert policy.handle(RoundClosed(cut, 9)) == [Start()]


def test_fork_needs_free_memory():
    policy = start_tournament()
    policy.handle(make_finished(5, "c"))
    assert policy.handle(RoundClosed([Standing(2, 90, 0.9, True)], 0)) == [Start()]


@pytest.mark.parametrize(("child_answer", "expected_weight"), [("c", 0.25), ("d", 1)])
def test_fork_that_repeats_its_parent_counts_only_for_its_own_tokens(child_answer, expected_weight):
    policy = start_tournament()
    policy.handle(make_finished(5, "e"))
    assert policy.handle(RoundClosed([Standing(2, 75, 0.9, True)], 9)) == [Fork(2)]
    policy.handle(make_finished(6, child_answer, tokens=25, inherited_tokens=75))
    policy.handle(make_finished(2, "c"))
    assert policy.weights() == pytest.approx([1, 1, 1, expected_weight, 1])


def test_vote_weight_favors_high_scores_and_clamps_both_factors():
    voters = [Standing(0, 100, 0.4), Standing(1, 1, 0.4), Standing(2, 100, 0.6), Standing(3, 100, 40)]
    options = AutoOptions(score_weight=2, length_weight=1, reference_score=0.4)
    assert compute_vote_weights(voters, options) == pytest.approx([0.8, 1.6, 0.8 * 2.25, 0.8 * 4])


@given(st.data(), st.integers(1, 24), st.sampled_from(["low", "medium", "high"]), st.booleans())
def test_search_ends_within_trace_count_and_width(data, traces, effort, forks):
    policy = make_policy(**TOURNAMENT | {"forks": forks}, traces=traces, effort=effort)
    running_ids, started_count, actions = [], 0, policy.begin()
    for _ in range(100):
        if any(isinstance(action, Finish) for action in actions):
            return
        for action in actions:
            if isinstance(action, Prune):
                running_ids.remove(action.trace)
            else:
                assert isinstance(action, Start) or action.parent in running_ids
                running_ids.append(started_count)
                started_count += 1
        assert len(running_ids) <= policy.width and started_count <= traces
        if not running_ids:
            break
        if data.draw(st.booleans()):
            cut = [Standing(trace, 90, data.draw(st.floats(0, 1)), True) for trace in running_ids]
            actions = policy.handle(RoundClosed(cut, 9))
        else:
            answer = data.draw(st.sampled_from(["a", "b", "c", None, "truncated", "failed"]))
            actions = policy.handle(make_finished(running_ids.pop(0), answer))
    assert running_ids or started_count == traces
