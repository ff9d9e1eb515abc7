import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.settings import make_search_settings
from thoughtbeam.policies.tree import Tree


@given(st.randoms(use_true_random=True))
def test_trace_equals_explicit_copy_of_its_ancestors(rng):
    tree = Tree([7, 8, 9], make_search_settings())
    copies = {tree.add_root(): ([], [])}  # Tokens, and each boundary's position and score.
    for _ in range(30):
        trace = rng.choice(tree.traces)
        tokens, thoughts = copies[trace]
        if rng.random() < 0.3:
            length = rng.randint(trace.fork_at + 1, trace.length + 1)
            inherited = [thought for thought in thoughts if thought[0] < length]
            child = tree.add_fork(trace, trace.find_last_boundary(length))
            copies[child] = tokens[: inherited[-1][0] - 3 if inherited else 0], inherited
        else:
            new_tokens = [rng.randrange(100) for _ in range(rng.randint(1, 5))]
            trace.tokens.extend(new_tokens)
            tokens += new_tokens
            thoughts.append((trace.length, rng.randrange(8)))
            trace.add_thoughts(*zip(thoughts[-1], strict=True))
            trace.scorer_states.append(bytes(thoughts[-1][1:]))
    for trace, (tokens, thoughts) in copies.items():
        assert trace.get_output_tokens().tolist() == tokens
        assert trace.get_scorer_state() == bytes(score for _, score in thoughts)
        assert trace.score == pytest.approx(
            sum(score for _, score in thoughts) / len(thoughts) if thoughts else None
        )
