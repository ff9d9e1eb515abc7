from tests.support.settings import make_search_settings
from thoughtbeam.policies import AdaptiveConsistency
from thoughtbeam.policies.adaptive_consistency import compute_leading_probability
from thoughtbeam.policies.events import Finish, Finished, Standing, Start


def make_finished(trace, answer, truncated=False):
    return Finished(Standing(trace, 9, None), truncated, answer, answer)


def test_beta_rule_stops_at_paper_counts():
    stops = [
        next(
            leader_count
            for leader_count in range(second_count, 99)
            if compute_leading_probability(leader_count, second_count) >= 0.95
        )
        for second_count in range(8)
    ]
    assert stops == [4, 6, 8, 9, 11, 12, 14, 15]


def test_samples_one_trace_at_a_time_until_consensus():
    policy = AdaptiveConsistency(make_search_settings(traces=20, consensus=0.95))
    assert policy.begin() == [Start()]
    actions = [
        policy.handle(make_finished(trace_id, answer))
        for trace_id, answer in enumerate(["a", "b", None, *"aaaaa"])
    ]
    assert actions == [[Start()]] * 7 + [[Finish("consensus")]]


def test_truncated_traces_count_toward_trace_limit():
    policy = AdaptiveConsistency(make_search_settings(traces=2, consensus=0.95))
    assert [policy.handle(make_finished(trace_id, None, truncated=True)) for trace_id in range(2)] == [
        [Start()],
        [],
    ]
