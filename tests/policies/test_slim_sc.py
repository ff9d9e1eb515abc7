import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.settings import make_search_settings
from thoughtbeam.policies import SlimSC
from thoughtbeam.policies.events import Advanced, Finished, Standing


def make_finished(trace, answer, truncated=False):
    return Finished(Standing(trace, 9, None), truncated, answer, answer)


def make_slim_sc(delay=0, seed=0):
    return SlimSC(make_search_settings(similarity=0.95, delay=delay, seed=seed))


def make_advanced(trace, *directions):
    return Advanced(trace, embeddings=list(np.eye(4)[list(directions)]))


def test_prunes_one_of_two_live_traces_with_same_thought():
    pruned_ids = set()
    for seed in range(8):
        policy = make_slim_sc(seed=seed)
        assert policy.handle(make_advanced(0, 0, 0, 1)) == policy.handle(make_advanced(1, 2)) == []
        (prune,) = policy.handle(make_advanced(1, 1, 1))
        pruned_ids.add(prune.trace)
    assert pruned_ids == {0, 1}


def test_ignores_thoughts_within_delay_and_ended_traces():
    policy = make_slim_sc(delay=1)
    assert policy.handle(make_advanced(0, 0)) == policy.handle(make_advanced(1, 0)) == []
    policy.handle(make_finished(0, "a"))
    assert policy.handle(make_advanced(1, 0)) == []


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3))))
def test_never_prunes_last_trace_or_any_trace_twice(thoughts):
    policy = make_slim_sc()
    pruned = [
        action.trace
        for trace, direction in thoughts
        for action in policy.handle(make_advanced(trace, direction))
    ]
    assert len(set(pruned)) == len(pruned) < max(1, len(dict(thoughts)))
