"""Tests where a trace is forked, and what its child inherits."""

import time

import pytest

from benchmarks.simulation.cluster import make_query, start_cluster
from tests.support import tiny
from tests.support.checks import get_forks_on_parent_engine
from thoughtbeam.policies import METHODS, Gambit
from thoughtbeam.policies.events import Fork, Prune, RoundClosed

pytestmark = pytest.mark.anyio


async def test_child_inherits_tokens_and_scores_up_to_boundary(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {}) as cluster:
        result = await cluster.search(make_query(traces=8, stride=1000, detail=True))
    children = [trace for trace in result.traces if trace.parent is not None and trace.parent < 8]
    assert children
    for child in children:
        parent = result.traces[child.parent]
        inherited = cluster.tokenizer.decode(parent.token_ids[: child.fork_at - parent.fork_at])
        assert inherited.endswith("\n\n")
        thoughts = parent.thoughts[: inherited.count("\n\n")] + child.thoughts
        scores = [thought.score for thought in thoughts if thought.score is not None]
        assert child.score == pytest.approx(sum(scores) / len(scores))
        assert len(child.logprobs) == len(child.token_ids) == child.tokens


@pytest.mark.parametrize("template", ["{{ messages[0].content }}<think>\n", "{{ messages[0].content }}"])
async def test_trace_is_not_forked_after_reasoning_ends_or_answer_starts(tmp_path, template):
    tiny.save_tokenizer(tmp_path, template)
    conclusion_marker = "</think>" if "think" in template else "The answer is"
    ending = conclusion_marker + "".join(f" {index}.\n\n" for index in range(30)) + "\\boxed{4}"
    async with start_cluster(tmp_path, {"ending": ending, "length": 100}) as cluster:
        result = await cluster.search(make_query(traces=8, detail=True))
    assert result.forks and result.answer == "4"
    assert result.text.startswith("<think>") == ("think" in template)
    for child in result.traces[8:]:
        parent = result.traces[child.parent]
        assert conclusion_marker not in cluster.tokenizer.decode(
            parent.token_ids[: child.fork_at - parent.fork_at]
        )


async def test_fork_starts_after_parent_has_ended(tokenizer_directory, monkeypatch):
    class SlowForkingGambit(Gambit):
        def handle(self, event):
            """Ignore trace ends, which could finish the search before the children start."""
            return super().handle(event) if isinstance(event, RoundClosed) else []

        def on_round(self, event):
            time.sleep(0.5)
            if len(event.cut) < 8 or event.cut[0].tokens != 200 or event.cut[0].trace:
                return []
            return [*map(Prune, range(4, 8)), *map(Fork, range(4))]

    monkeypatch.setitem(METHODS, "gambit", SlowForkingGambit)
    async with start_cluster(tokenizer_directory, {"length": 300}) as cluster:
        result = await cluster.search(make_query(traces=8, interval=200))
    children = [trace for trace in result.traces[8:] if result.traces[trace.parent].tokens < 400]
    assert children and all(child.tokens for child in children)


async def test_forks_move_when_parent_engine_is_full(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {"slots": 4}, {"slots": 4}) as cluster:
        result = await cluster.search(make_query(traces=8, swap=4, warmup=16))
    assert 0 < len(get_forks_on_parent_engine(result)) < result.forks
