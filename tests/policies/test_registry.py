import pytest
from pydantic import Field

from benchmarks.simulation.cluster import start_cluster
from thoughtbeam.api.rpc import to_proto_fields
from thoughtbeam.errors import InvalidInput, StartupError, ThoughtbeamError
from thoughtbeam.policies import METHODS, MethodOptions, Policy
from thoughtbeam.policies.events import Finish, Start
from thoughtbeam.policies.registry import load_methods, validate_method_options
from thoughtbeam.schema.options import Options, Query

pytestmark = pytest.mark.anyio


class MarginOptions(MethodOptions):
    margin: int = Field(2, ge=1)


class StopAtMargin(Policy):
    options_model = MarginOptions

    def on_finished(self, event):
        return [Finish("margin")] if len(self.completed) >= self.method_options.margin else []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "unknown method 'best': choose from auto, gambit, step"),
        ({"method": "examples.first_to_three:FirstToThree"}, "unknown method"),
        ({"method": "majority", "swap": 2}, "'swap' is an option of gambit, not of majority"),
        ({"margin": 2}, "unknown option 'margin'"),
        ({"method": "gambit:swap=-1"}, "swap: Input should be greater than or equal to 0"),
        ({"warmup": "long"}, "warmup: Input should be a valid integer"),
    ],
)
def test_unknown_methods_and_invalid_options_are_rejected(options, message):
    with pytest.raises(InvalidInput, match=message):
        validate_method_options(METHODS, Options(**options))


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        ({"a": "nowhere:Thing"}, "No module named 'nowhere'"),
        ({"a": "json:loads"}, "not a subclass"),
        ({"step": "a:B"}, "taken"),
    ],
)
def test_invalid_policy_is_rejected_at_startup(policies, message):
    with pytest.raises(StartupError, match=message):
        load_methods(policies)


async def test_example_policy_runs(tokenizer_directory):
    async with start_cluster(
        tokenizer_directory, {}, policies={"mine": "examples.first_to_three:FirstToThree"}
    ) as cluster:
        result = await cluster.search(Query(question="Why?", method="mine", traces=16, seed=1))
    assert (result.method, result.stop_reason, result.votes[0].count) == ("mine", "three_agree", 3)


@pytest.mark.parametrize(
    ("on_finished", "message"),
    [(lambda *_: 1 / 0, "mine failed: ZeroDivisionError"), (lambda *_: [Start()] * 9, "more than its 8")],
)
async def test_faulty_policy_fails_only_its_own_search(
    tokenizer_directory, monkeypatch, on_finished, message
):
    monkeypatch.setitem(METHODS, "mine", type("Faulty", (Policy,), {"on_finished": on_finished}))
    async with start_cluster(tokenizer_directory, {}) as cluster:
        with pytest.raises(ThoughtbeamError, match=message):
            await cluster.search(Query(question="Why?", method="mine"))
        await cluster.wait_until_idle()
        assert (await cluster.search(Query(question="Why?", method="single"))).answer


async def test_custom_policy_declares_and_receives_options(tokenizer_directory, monkeypatch):
    monkeypatch.setitem(METHODS, "mine", StopAtMargin)
    async with start_cluster(tokenizer_directory, {}) as cluster:
        for options, margin in [
            ({"method": "mine"}, 2),
            ({"method": "mine:margin=5"}, 5),
            ({"method": "mine", "margin": 3}, 3),
        ]:
            result = await cluster.search(Query(question="Why?", **options))
            assert (result.method, result.stop_reason, result.settings.margin) == ("mine", "margin", margin)
            assert sum(vote.count for vote in result.votes) == margin and result.settings.warmup is None
        assert to_proto_fields(result)["settings"]["custom_options"] == {"margin": "3"}
        for method, message in [
            ("mine:margin=0", "margin: Input should be"),
            ("gambit:margin=1", "of mine, not of"),
        ]:
            with pytest.raises(InvalidInput, match=message):
                await cluster.search(Query(question="Why?", method=method))
