"""A search is restored exactly from its checkpoints, each of which holds only what is new."""

from array import array
from dataclasses import fields

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from thoughtbeam.policies import Policy
from thoughtbeam.policies.events import Advanced, Evicted, Finished, RoundClosed, Standing
from thoughtbeam.policies.tree import Trace
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.schema.options import SearchSettings
from thoughtbeam.search.checkpoints import Checkpointer
from thoughtbeam.search.inputs import SearchInputs
from thoughtbeam.search.search import Search

SETTINGS = SearchSettings(
    traces=99, max_tokens=9999, seed=1, temperature=1, top_k=0, top_p=1, min_p=0, stride=9
)
STANDINGS = st.builds(
    Standing, st.integers(0, 9), st.integers(0, 99), st.none() | st.floats(0, 1), st.booleans()
)
EVENTS = st.one_of(
    st.builds(Finished, STANDINGS, st.booleans(), st.none() | st.text(), st.none() | st.text()),
    st.builds(Evicted, STANDINGS),
    st.builds(RoundClosed, st.lists(STANDINGS, max_size=3), st.integers(0, 9)),
    st.builds(Advanced, st.just(0), st.lists(st.floats(0, 9), max_size=3), st.just([np.float32([0.1, 2])])),
)


class RecordingPolicy(Policy):
    def handle(self, event):
        self.completed.append(repr(event))
        return []


def create_search():
    search = Search(
        RecordingPolicy(SETTINGS), SearchInputs(0, [1, 2], (), None, 0, None, None, None, None), None
    )
    return search, Checkpointer(search)


def grow_trace(live, token_count):
    end = live.trace.length + token_count - 1
    thought = {"boundaries": [end], "scores": [1 / end], "scorer_states": [b"%d" % end]}
    values = [0.3] * token_count
    live.on_update(
        pb.Update(
            tokens=range(token_count), logprobs=values, confidences=values, accepted_drafts=1, **thought
        )
    )


def describe_search(search):
    names = [field.name for field in fields(Trace) if field.name != "parent"]
    traces = [
        [trace.parent and trace.parent.id, *(getattr(trace, name) for name in names)]
        for trace in search.tree.traces
    ]
    confidences = {
        trace_id: live.dispatched_confidence_count for trace_id, live in search.live_traces.items()
    }
    return traces, confidences, search.policy.completed


@given(
    st.lists(
        st.tuples(st.sampled_from(["start", "grow", "fork", "end", "save"]), st.integers(0, 99)) | EVENTS
    )
)
def test_restored_search_equals_the_original(steps):
    (search, checkpointer), checkpoints = create_search(), []
    for step in [*steps, ("save", 0)]:
        if not isinstance(step, tuple):
            search.call_policy(step)
        elif step[0] == "save":
            checkpoints += filter(None, [checkpointer.build_checkpoint()])
        elif step[0] == "start" or not search.live_traces:
            search.add_live_trace(search.tree.add_root())
        else:
            live = list(search.live_traces.values())[step[1] % len(search.live_traces)]
            if step[0] == "grow":
                grow_trace(live, 2 + step[1])
            elif step[0] == "fork":
                search.add_live_trace(search.tree.add_fork(live.trace, live.trace.last_boundary))
            else:
                search.live_traces.pop(live.trace.id).trace.status = "pruned"
    restored, checkpointer = create_search()
    checkpointer.restore_search(checkpoints)
    assert describe_search(restored) == describe_search(search) and checkpointer.build_checkpoint() is None


def test_checkpoint_size_does_not_depend_on_earlier_tokens():
    search, checkpointer = create_search()
    search.add_live_trace(trace := search.tree.add_root())
    trace.tokens += array("I", range(30_000))
    assert len(checkpointer.build_checkpoint()) > 120_000
    search.add_live_trace(search.tree.add_fork(trace, trace.last_boundary._replace(position=30_000)))
    trace.tokens.append(1)
    assert len(checkpointer.build_checkpoint()) < 500
