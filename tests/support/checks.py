"""Checks the invariants of every result."""


def check_result(result):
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
    for trace in traces:
        assert trace.fork_at - result.usage.prompt_tokens + trace.tokens <= settings.max_tokens
        if trace.parent is None:
            assert trace.fork_at == result.usage.prompt_tokens
        else:
            parent = traces[trace.parent]
            assert parent.fork_at < trace.fork_at < parent.fork_at + parent.tokens


def get_forks_on_parent_engine(result):
    """Return the forks that generated tokens on their parent's engine."""
    forks = [trace for trace in result.traces if trace.parent is not None and trace.tokens]
    return [fork for fork in forks if fork.engine == result.traces[fork.parent].engine]
