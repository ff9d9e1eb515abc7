"""Builds the command that starts a trace on an engine."""

from thoughtbeam.engine.protocol import pack_tokens
from thoughtbeam.policies.policy import Policy
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.search.inputs import SearchInputs
from thoughtbeam.search.live_trace import LiveTrace

_SCORING_MODES = {"mean": pb.SCORING_MEAN, "position": pb.SCORING_POSITION, "random": pb.SCORING_RANDOM}


def build_start_command(
    live: LiveTrace, policy: Policy, inputs: SearchInputs, distiller: pb.Distiller | None
) -> pb.Start:
    """The command holds all that an engine needs to decode the trace, wherever it has run before."""
    trace, settings, prompt_length = live.trace, policy.settings, len(inputs.prompt)
    boundary = trace.last_boundary
    return pb.Start(
        search=inputs.id,
        tokens=pack_tokens(inputs.prompt) + pack_tokens(trace.get_output_tokens()),
        sampling=pb.Sampling(
            temperature=trace.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            min_p=settings.min_p,
            seed=trace.seed,
            explore=settings.explore,
            distiller=distiller,
            first_temperature=settings.fire,
            first_position=prompt_length if settings.fire else 0,
            features=inputs.features,
            cache_salt=inputs.cache_salt,
        ),
        limit=live.max_length or prompt_length + settings.max_tokens,
        evictable=policy.evicts,
        displaces=policy.forks_displace_traces and trace.parent is not None,
        stride=settings.stride,
        scoring=_SCORING_MODES[settings.scoring],
        scored_to=boundary.position,
        score=boundary.mean_score,
        thoughts=boundary.thought_count,
        scorer_state=trace.get_scorer_state(),
        reports_confidences=inputs.reports_confidences,
        round_end_position=live.round_end_position,
        interval=policy.round_tokens,
        budget_position=live.budget_position,
        reserved_kv_tokens=inputs.footprint.trace_tokens,
    )
