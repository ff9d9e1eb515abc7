"""The invariants of every result, which the soak test and the test suite check."""

from thoughtbeam.schema.results import Result


def check_result(result: Result) -> None:
    """Assert that the token counts, votes and fork positions of `result` agree with its traces."""
    traces, settings = result.traces, result.settings
    assert [trace.id for trace in traces] == list(range(len(traces)))
    assert result.usage.generated_tokens == sum(trace.tokens for trace in traces)
    assert len({trace.seed for trace in traces}) == len(traces)
    assert sum(trace.status == "completed" for trace in traces) <= settings.traces
    voters = [trace for trace in traces if trace.answer is not None]
    assert all(trace.status == "completed" for trace in voters)
    assert sum(vote.count for vote in result.votes) <= len(voters)
    assert result.answer == (result.votes[0].answer if result.votes else None)
    assert result.forks == sum(len(decision.forked) for decision in result.decisions)
    completed_kinds = {bool(trace.forced_tokens) for trace in traces if trace.status == "completed"}
    assert completed_kinds <= {result.forced}
    for trace in traces:
        assert (
            trace.fork_at - result.usage.prompt_tokens + trace.forced_tokens + trace.tokens
            <= settings.max_tokens
        )
        if trace.parent is None:
            assert trace.fork_at == result.usage.prompt_tokens
        else:
            parent = traces[trace.parent]
            assert parent.fork_at < trace.fork_at < parent.fork_at + parent.tokens + bool(trace.forced_tokens)
