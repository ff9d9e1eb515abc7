"""Tests policies that were written for release 0.1, which had no `options_model`."""

from typing import ClassVar

import pytest

from benchmarks.simulation.cluster import make_query, start_cluster
from thoughtbeam.errors import InvalidInput
from thoughtbeam.policies import METHODS, Gambit, Policy
from thoughtbeam.policies.events import Finish

pytestmark = pytest.mark.anyio


class StopAtFirstRound(Policy):
    options = frozenset({"interval", "consensus"})
    defaults: ClassVar = {"consensus": 0.75, "temperature": 0.9}

    def on_round(self, event):
        return [Finish(f"{self.settings.interval} {self.settings.consensus} {self.settings.warmup}")]


class FixedOptions(Policy):
    defaults: ClassVar = {"vote": "score", "interval": 20}


class GambitWithConsensus(Gambit):
    options = Gambit.options | {"consensus"}
    defaults: ClassVar = {**Gambit.defaults, "swap": 3}

    def on_finished(self, event):
        if len(self.completed) >= self.settings.consensus * self.settings.traces:
            return [Finish("enough_completed")]
        return super().on_finished(event)


@pytest.fixture
def run_policy(tokenizer_directory, monkeypatch):
    async def run_search(policy_class, **options):
        monkeypatch.setitem(METHODS, "custom", policy_class)
        async with start_cluster(tokenizer_directory, {"length": 100}) as cluster:
            return await cluster.search(make_query(method="custom", **options))

    return run_search


async def test_policy_reads_built_in_options_from_settings(run_policy):
    result = await run_policy(StopAtFirstRound)
    assert (result.stop_reason, result.settings.temperature) == ("16 0.75 None", 0.9)
    assert (await run_policy(StopAtFirstRound, interval=24, consensus=0.6)).stop_reason == "24 0.6 None"


async def test_defaults_apply_to_options_that_requests_cannot_set(run_policy):
    result = await run_policy(FixedOptions)
    assert result.rounds and (result.settings.vote, result.settings.interval) == ("score", 20)
    assert result.votes[0].weight < result.votes[0].count
    with pytest.raises(InvalidInput, match=r"'vote' is an option of .*, not of custom"):
        await run_policy(FixedOptions, vote="count")


async def test_gambit_subclass_adds_options_and_defaults(run_policy):
    result = await run_policy(GambitWithConsensus, consensus=0.6, warmup=16)
    assert result.forks and result.stop_reason == "enough_completed"
    assert (result.settings.swap, result.settings.vote, result.settings.warmup) == (3, "score", 16)
    assert "consensus" not in Gambit.options
