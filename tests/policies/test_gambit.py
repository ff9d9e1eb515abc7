from hypothesis import given
from hypothesis import strategies as st

from tests.support.settings import make_search_settings
from thoughtbeam.policies import Gambit
from thoughtbeam.policies.events import Evicted, Finish, Finished, Fork, Prune, RoundClosed, Standing

WARMUP_TOKENS = 160


def make_gambit(traces, swap=1, floor=None, warmup=WARMUP_TOKENS, **options):
    return Gambit(
        make_search_settings(
            traces=traces, swap=swap, floor=floor, warmup=warmup, interval=10, vote="score", **options
        )
    )


def make_round(*scores, in_warmup=(), concluding=(), room=99):
    return RoundClosed(
        [
            Standing(
                trace_id, 10 if trace_id in in_warmup else WARMUP_TOKENS, score, trace_id not in concluding
            )
            for trace_id, score in enumerate(scores)
        ],
        room,
    )


def make_eviction(trace, score):
    return Evicted(Standing(trace, WARMUP_TOKENS, score, forkable=True))


def test_no_actions_during_warmup():
    assert make_gambit(4).handle(make_round(0.9, 0.1, 0.5, in_warmup={0, 1, 2})) == []


def test_at_capacity_worst_are_pruned_and_best_are_forked():
    assert make_gambit(5, swap=2).handle(make_round(0.3, 0.9, 0.5, 0.2, 0.8)) == [
        Prune(3),
        Prune(0),
        Fork(1),
        Fork(4),
    ]


def test_swap_replaces_at_most_half_of_scored_traces():
    assert make_gambit(5, swap=5).handle(make_round(0.9, 0.8, 0.1, None, None)) == [Prune(2), Fork(0)]


def test_ineligible_parent_is_skipped():
    assert make_gambit(4).handle(make_round(0.9, 0.8, 0.7, 0.1, in_warmup={0}, concluding={1})) == [
        Prune(3),
        Fork(2),
    ]


def test_trace_is_not_replaced_by_child_of_worse_parent():
    assert make_gambit(3).handle(make_round(0.9, 0.8, 0.1, in_warmup={0, 1})) == []


def test_unscored_trace_ranks_as_average():
    assert make_gambit(4).handle(make_round(0.9, None, 0.6, 0.3, concluding={1})) == [Prune(3), Fork(0)]


def test_below_capacity_best_are_forked_once_each():
    assert make_gambit(5).handle(make_round(0.3, 0.9, 0.5)) == [Fork(1), Fork(2)]
    assert make_gambit(9).handle(make_round(0.3, 0.9)) == [Fork(1), Fork(0)]


def test_filling_vacancies_needs_free_memory_but_swapping_does_not():
    assert make_gambit(5).handle(make_round(0.3, 0.9, 0.5, room=1)) == [Fork(1)]
    assert make_gambit(5).handle(make_round(0.3, 0.9, 0.5, room=0)) == [Prune(0), Fork(1)]


def test_floor_prunes_only_after_warmup():
    assert make_gambit(3, floor=0.1).handle(make_round(0.05, 0.9, 0.01, in_warmup={2})) == [Prune(0), Fork(1)]


def test_floor_keeps_best_trace_until_one_completes():
    assert make_gambit(2, floor=0.1).handle(make_round(0.02, 0.05)) == [Prune(0), Fork(1)]


def test_ghost_counts_toward_capacity_and_is_not_forked():
    policy = make_gambit(3)
    policy.handle(make_eviction(2, 0.99))
    assert policy.handle(make_round(0.8, 0.2)) == [Prune(1), Fork(0)]


def test_ghost_is_replaced_only_with_free_memory():
    policy = make_gambit(3)
    policy.handle(make_eviction(2, 0.1))
    assert policy.handle(make_round(0.8, 0.5, room=0)) == [Prune(1), Fork(0)]
    assert policy.handle(make_round(0.8, 0.5, room=1)) == [Fork(0)]
    assert not policy.ghosts


def test_ghost_expires():
    policy = make_gambit(2, swap=0)
    policy.handle(make_eviction(1, 0.99))
    assert [policy.handle(make_round(0.5)) for _ in range(5)] == [[], [], [], [], [Fork(0)]]


def test_vote_is_weighted_by_score_with_mean_for_unscored():
    policy = make_gambit(3)
    actions = [
        policy.handle(Finished(Standing(trace_id, 9, score), False, "1", "1"))
        for trace_id, score in enumerate([0.25, None, 0.75])
    ]
    assert actions == [[], [], [Finish("all_completed")]]
    assert policy.weights() == [0.25, 0.5, 0.75]


def test_forking_stops_after_capacity_traces_are_truncated():
    policy = make_gambit(2)
    for trace in (7, 8):
        assert policy.handle(make_round(0.5)) == [Fork(0)]
        policy.handle(Finished(Standing(trace, 9, 0.5), True, None, None))
    assert policy.handle(make_round(0.5)) == []


@given(
    st.integers(1, 24),
    st.integers(0, 8),
    st.sampled_from([None, 0.3]),
    st.integers(0, 40),
    st.randoms(use_true_random=True),
)
def test_invariants_hold_through_random_search(capacity, swap, floor, warmup, rng):
    policy = make_gambit(capacity, swap, floor, warmup)
    tokens = dict.fromkeys(range(len(policy.begin())), 0)
    next_trace_id, completed_count = len(tokens), 0
    for _ in range(60):
        scores = {trace: rng.choice([None, 0.5, rng.random(), rng.random()]) for trace in tokens}
        for trace in list(tokens):
            tokens[trace] += 10
            if (outcome := rng.random()) < 0.12:
                standing = Standing(trace, tokens.pop(trace), scores[trace])
                completed_count += outcome < 0.05
                event = Finished(standing, outcome >= 0.05, "1", "1") if outcome < 0.07 else Evicted(standing)
                assert policy.handle(event) == (
                    [Finish("all_completed")] if completed_count == capacity else []
                )
                if completed_count == capacity:
                    return
        standings = {
            trace_id: Standing(
                trace_id,
                tokens[trace_id],
                scores[trace_id],
                scores[trace_id] is not None and rng.random() < 0.8,
            )
            for trace_id in tokens
        }
        room = rng.choice([0, 1, 99])
        was_full = len(tokens) == capacity
        actions = policy.handle(RoundClosed(list(standings.values()), room))

        pruned = [action.trace for action in actions if isinstance(action, Prune)]
        parents = [action.parent for action in actions if isinstance(action, Fork)]
        assert len(set(pruned + parents)) == len(actions) and set(pruned + parents) <= tokens.keys()
        assert all(standings[parent].forkable and tokens[parent] >= warmup for parent in parents)
        assert len(parents) - len(pruned) <= room
        below_floor = [
            trace_id
            for trace_id in pruned
            if floor
            and tokens[trace_id] >= warmup
            and scores[trace_id] is not None
            and scores[trace_id] < floor
        ]
        swapped = set(pruned) - set(below_floor)
        assert len(swapped) <= min(swap, len(parents))
        if was_full and not below_floor:
            assert len(pruned) == len(parents)
        for parent in parents:
            assert all(scores[trace_id] is None or scores[trace_id] <= scores[parent] for trace_id in swapped)
            unselected = [
                trace_id
                for trace_id in tokens.keys() - {*parents, *pruned}
                if standings[trace_id].forkable and tokens[trace_id] >= warmup
            ]
            assert all(scores[trace_id] <= scores[parent] for trace_id in unselected)

        for trace in pruned:
            del tokens[trace]
        tokens |= dict.fromkeys(range(next_trace_id, next_trace_id + len(parents)), 0)
        next_trace_id += len(parents)
        assert len(tokens) + len(policy.ghosts) <= capacity


def test_paper_preset_keeps_ghosts_and_forks_without_free_memory():
    policy = make_gambit(2, swap=0, preset="paper")
    policy.handle(make_eviction(1, 0.99))
    assert not any(policy.handle(make_round(0.5)) for _ in range(50))
    assert make_gambit(3, preset="paper").handle(make_round(0.3, 0.9, room=0)) == [Fork(1)]
