"""Resolves the options that a request omits, from the model, one engine's capacity and the settings."""

import secrets
from bisect import bisect_right
from collections.abc import Callable, Sequence

from thoughtbeam.errors import ContextLengthExceeded, InvalidInput
from thoughtbeam.models.profiles import Profile, is_greedy
from thoughtbeam.policies import Auto, Policy
from thoughtbeam.policies.options import SearchContext
from thoughtbeam.policies.registry import expand_preset, resolve_method_options
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.schema.options import EFFORT_SCALES, MAX_TRACES, Options, SearchOptions, SearchSettings
from thoughtbeam.schema.tuning import Tuning
from thoughtbeam.search.sizing import Footprint, estimate_footprint, get_smallest_capacity
from thoughtbeam.settings import Settings

_MAX_DEFAULT_TRACES = 256


class Defaults:
    """Keeps no state between requests, so the same request always resolves to the same settings."""

    def __init__(
        self,
        profile: Profile,
        expects_thinking: bool,
        service_settings: Settings,
        tuning: Tuning | None = None,
    ) -> None:
        self._profile, self._tuning = profile, tuning
        self._service_settings, self.expects_thinking = service_settings, expects_thinking
        self._max_tokens = profile.max_tokens or (32_768 if expects_thinking else 2048)
        # Recorded Qwen3 traces have medians of up to 19,000 tokens on contest problems.
        self._typical_length = profile.typical_length or (20_000 if expects_thinking else 150)

    def resolve_settings(
        self,
        policy_class: type[Policy],
        options: Options,
        prompt_tokens: int,
        engines: Sequence[pb.EngineInfo],
    ) -> SearchSettings:
        """Return the settings to run. Raises `InvalidInput` if `options` cannot work as requested."""
        explicit_trace_count, options = options.traces, expand_preset(policy_class, options)
        max_tokens = self._resolve_max_tokens(options, prompt_tokens, engines)
        length = min(max_tokens, self.get_typical_length(engines))
        general_values = {
            "force_answer": True,
            "seed": secrets.randbits(31),
            "stride": min(1024, max(16, length // 3)),
            **self._profile.sampling._asdict(),
            **policy_class.defaults,
            **options.model_dump(exclude_none=True, include=set(SearchSettings.model_fields)),
            "max_tokens": max_tokens,
        }
        has_probabilities = engines[0].scores_are_probabilities and options.scoring != "random"
        fitting_count = self._count_fitting_traces(policy_class, prompt_tokens, engines)
        tuning = select_tuning(self._tuning, options) if issubclass(policy_class, Auto) else None
        tuned_options = tuning.options if tuning else {}

        def build_settings(trace_count: int) -> SearchSettings:
            context = SearchContext(
                length,
                max_tokens,
                trace_count,
                has_probabilities,
                scorer_is_validated=has_probabilities and engines[0].scorer_is_validated,
                can_fork=not engines[0].recomputes_forks,
                max_concurrency=min(fitting_count, _count_affordable_traces(options.budget, length)),
                tuned=tuned_options,
            )
            method_values = resolve_method_options(policy_class, options.method_options, context)
            return SearchSettings.model_validate({**general_values, **method_values, "traces": trace_count})

        settings = build_settings(1)
        _validate_engine_support(policy_class, settings, options, engines)
        if is_greedy(settings.fire or settings.temperature, settings.top_k, settings.top_p, settings.min_p):
            _validate_greedy_counts(settings, explicit_trace_count)
            return settings
        if trace_count := options.traces:
            if trace_count > (limit := self._service_settings.max_traces):
                raise InvalidInput(f"traces is {trace_count}, but this service allows at most {limit}")
        else:
            trace_count = (
                self._service_settings.default_options.traces
                or int(tuned_options.get("traces") or 0)
                or _fit_trace_count(policy_class, build_settings, fitting_count, engines[0].device)
            )
            trace_count = self._adjust_default_traces(policy_class, settings, trace_count, length)
        trace_count = min(trace_count, policy_class.most_traces)
        for name, count in {"n": settings.n, "passing_traces": settings.passing_traces}.items():
            if (count or 1) > trace_count:
                raise InvalidInput(f"{name} is {count}, but the search has at most {trace_count} traces")
        return build_settings(trace_count)

    def estimate_footprint(
        self, policy: Policy, prompt_tokens: int, engines: Sequence[pb.EngineInfo]
    ) -> Footprint:
        length, capacity = self.get_typical_length(engines), get_smallest_capacity(engines)
        return estimate_footprint(type(policy), prompt_tokens, length, policy.settings.max_tokens, capacity)

    def get_typical_length(self, engines: Sequence[pb.EngineInfo]) -> int:
        return self._service_settings.typical_length or engines[0].typical_length or self._typical_length

    def _resolve_max_tokens(
        self, options: Options, prompt_tokens: int, engines: Sequence[pb.EngineInfo]
    ) -> int:
        context_length = min(engine.context_length for engine in engines)
        free_tokens = context_length - prompt_tokens
        if options.max_tokens and options.max_tokens > free_tokens:
            raise ContextLengthExceeded(
                f"max_tokens is {options.max_tokens:,}, but the prompt leaves {free_tokens:,} "
                f"of the model's context of {context_length:,} tokens"
            )
        default_max_tokens = self._service_settings.default_options.max_tokens or self._max_tokens
        return options.max_tokens or min(free_tokens, default_max_tokens)

    def _count_fitting_traces(
        self, policy_class: type[Policy], prompt_tokens: int, engines: Sequence[pb.EngineInfo]
    ) -> int:
        """A request's `max_tokens` does not enter, so that a low limit never multiplies the traces."""
        capacity = get_smallest_capacity(engines)
        length, max_length = self.get_typical_length(engines), engines[0].context_length
        footprint = estimate_footprint(policy_class, prompt_tokens, length, max_length, capacity)
        return footprint.count_fitting_traces(capacity)

    def _adjust_default_traces(
        self, policy_class: type[Policy], settings: SearchSettings, trace_count: int, length: int
    ) -> int:
        """Scale a default trace count by `effort`, and keep it within `budget`, `n` and `max_traces`."""
        if settings.effort and "effort" not in policy_class.options:
            trace_count = int(trace_count * EFFORT_SCALES[settings.effort])
        if not policy_class.starts_narrow:
            trace_count = min(trace_count, _count_affordable_traces(settings.budget, length))
        return min(
            max(trace_count, settings.n or 1, settings.passing_traces or 1), self._service_settings.max_traces
        )


def select_tuning(tuning: Tuning | None, options: SearchOptions) -> Tuning | None:
    """Return `tuning`, unless `options` give the traces other scores or votes than it was fitted to."""
    return tuning if options.scoring in (None, "mean") and not options.verifier else None


def _count_affordable_traces(budget: int | None, typical_length: int) -> int:
    """With more traces at once, `budget` could run out before any of them completes."""
    return max(1, budget // (2 * typical_length)) if budget else MAX_TRACES


def _fit_trace_count(
    policy_class: type[Policy],
    build_settings: Callable[[int], SearchSettings],
    fitting_count: int,
    device: str,
) -> int:
    """Return the largest trace count, up to the method's own, that runs at most `fitting_count` at once."""
    max_count = (
        policy_class.cpu_traces if device == "cpu" else policy_class.usual_traces or _MAX_DEFAULT_TRACES
    )
    if max_count <= fitting_count:
        return max_count

    def compute_width(trace_count: int) -> int:
        settings = build_settings(trace_count)
        return policy_class(settings.model_copy(update={"effort": settings.effort and "medium"})).width

    return max(1, bisect_right(range(1, max_count + 1), fitting_count, key=compute_width))


def _validate_greedy_counts(settings: SearchSettings, trace_count: int | None) -> None:
    for name, count in {
        "traces": trace_count,
        "n": settings.n,
        "passing_traces": settings.passing_traces,
    }.items():
        if count and count > 1:
            raise InvalidInput(
                f"{name} is {count}, but with temperature={settings.temperature:g}, "
                f"top_k={settings.top_k}, top_p={settings.top_p:g} and min_p={settings.min_p:g} "
                f"every trace is identical: omit {name}, or sample at a temperature above 0"
            )


def _validate_engine_support(
    policy_class: type[Policy], settings: SearchSettings, options: Options, engines: Sequence[pb.EngineInfo]
) -> None:
    if settings.explore and not all(engine.distillers for engine in engines):
        raise InvalidInput(
            f"explore={settings.explore:g} needs a distiller slot, but this service has none: "
            "distillers is 0, or the engine cannot read this model's first layer and LM head"
        )
    if engines[0].recomputes_forks and policy_class(settings).may_fork:
        raise InvalidInput(
            f"{options.method} forks, and vLLM cannot reuse this model's prefixes: use the method majority"
        )
    if settings.distiller and not settings.explore:
        raise InvalidInput("'distiller' needs 'explore', or the method esamp")
