import random

import pytest

from benchmarks.ablations import ABLATION_POLICIES, REPLAYED_ABLATIONS
from thoughtbeam.evaluation.pools import RecordedTrace, build_pool
from thoughtbeam.evaluation.replay import replay_pools
from thoughtbeam.policies import METHODS
from thoughtbeam.schema.options import Options

AUTO = {"method": "auto", "horizon": 12, "score_weight": 2, "floor": 0.3, "warmup": 200}


@pytest.mark.parametrize("name", REPLAYED_ABLATIONS)
def test_ablation_changes_tokens_used(name):
    """An ablation that overrides a method which `Auto` no longer has would silently equal `auto`."""
    rng = random.Random(0)
    traces = [
        RecordedTrace(
            tokens=rng.randint(100, 500),
            answer=rng.choice("1112345678"),
            thought_ends=[50],
            thought_scores=[rng.random()],
        )
        for _ in range(32)
    ]
    arms = {"auto": Options(**AUTO), name: Options(**AUTO | REPLAYED_ABLATIONS[name])}
    methods = METHODS | ABLATION_POLICIES
    summaries = replay_pools([build_pool("1", traces)], arms, methods, 30, 0, lambda *_: None)
    assert summaries[name].tokens != summaries["auto"].tokens
