"""Tests the resolution of the options that a request omits."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thoughtbeam.coordinator.defaults import Defaults
from thoughtbeam.coordinator.service_options import ServiceOptions
from thoughtbeam.errors import InvalidInput, StartupError
from thoughtbeam.models.profiles import DEFAULT_CPU_MODEL, DEFAULT_GPU_MODEL, get_model_profile
from thoughtbeam.policies import METHODS
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.schema.options import Options
from thoughtbeam.search.sizing import get_capacity
from thoughtbeam.settings import Settings

PROMPT_TOKENS = 100


def make_gpu_info(**fields):
    sizes = {"kv_tokens": 400_000, "max_traces": 256, "context_length": 262_144, "distillers": 8}
    scorer = {"scores_are_probabilities": True, "scorer_is_validated": True}
    return pb.EngineInfo(**{"device": "cuda", **sizes, **scorer, **fields})


H100 = make_gpu_info()

CPU = pb.EngineInfo(device="cpu", kv_tokens=26_000, max_traces=256, context_length=8192)


def build_policy(options, model=DEFAULT_GPU_MODEL, engines=(H100,), **service_settings):
    """Return the policy and its footprint, as the coordinator resolves them."""
    settings = Settings.parse(service_settings)
    service_options = ServiceOptions(settings, METHODS)
    options = service_options.apply_defaults(Options(**options))
    policy_class, options = service_options.select_method(options, engines[0])
    defaults = Defaults(get_model_profile(model), True, settings)
    policy = policy_class(defaults.resolve_settings(policy_class, options, PROMPT_TOKENS, engines))
    return policy, defaults.estimate_footprint(policy, PROMPT_TOKENS, engines)


def resolve_settings(options, **context):
    return build_policy(options, **context)[0].settings


def select_method(options, **context):
    policy_class = type(build_policy(options, **context)[0])
    return next(name for name, candidate in METHODS.items() if candidate is policy_class)


def test_profiled_model_gets_paper_lengths():
    settings = resolve_settings({})
    assert (settings.warmup, settings.interval, settings.floor) == (12_000, 200, 0.1)
    assert (settings.traces, settings.max_tokens) == (26, 60_000)


@given(st.sampled_from(list(METHODS)), st.integers(20_000, 3_000_000), st.integers(2, 64))
def test_default_search_fits_one_engine_at_any_engine_count(method, kv_tokens, engine_count):
    engine = make_gpu_info(kv_tokens=kv_tokens, context_length=min(kv_tokens, 262_144))
    policy, footprint = build_policy({"method": method}, engines=[engine])
    assert footprint.compute_demand(policy.width).compute_utilization(get_capacity(engine)) <= 1
    assert policy.settings.traces >= 4 or method == "single"
    assert (
        resolve_settings({"method": method}, engines=[engine] * engine_count).traces == policy.settings.traces
    )


def test_low_max_tokens_scales_rounds_but_adds_no_traces():
    settings = resolve_settings({"max_tokens": 1000})
    assert (settings.warmup, settings.traces) == (400, resolve_settings({}).traces)
    assert all(resolve_settings({"max_tokens": limit}).warmup < limit for limit in (1, 2, 16, 17))


def test_short_typical_length_gives_short_rounds():
    settings = resolve_settings({"method": "gambit"}, model=DEFAULT_CPU_MODEL, engines=[CPU])
    assert (settings.traces, settings.swap, settings.interval, settings.warmup) == (8, 1, 16, 60)
    assert settings.floor is None


def test_profile_sets_sampling_defaults():
    settings = resolve_settings({}, model="Microsoft/phi-4-reasoning-plus")
    assert (settings.temperature, settings.top_k, settings.max_tokens) == (0.8, 50, 32_000)


def test_typical_length_precedence_is_settings_scorer_model():
    engines_with_scorer = [make_gpu_info(typical_length=5000)]
    assert resolve_settings({}, model="unknown").warmup == 8000
    assert resolve_settings({}, engines=engines_with_scorer).warmup == 2000
    assert resolve_settings({}, engines=engines_with_scorer, typical_length=10_000).warmup == 4000


@pytest.mark.parametrize("method", [None, *METHODS])
@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"temperature": 1e-7}, {"top_k": 1}, {"min_p": 1}])
def test_greedy_sampling_runs_one_trace_and_rejects_more(method, greedy):
    assert (
        resolve_settings({"method": method, "effort": "high", **greedy}, default_options={"traces": 8}).traces
        == 1
    )
    with pytest.raises(InvalidInput, match=r"traces is 2, .* every trace is identical"):
        resolve_settings({"method": method, "traces": 2, **greedy})


def test_fire_makes_greedy_traces_differ():
    assert resolve_settings({"temperature": 0, "fire": 30, "traces": 4}).traces == 4


@pytest.mark.parametrize(
    "engine", [make_gpu_info(scorer_is_validated=False), make_gpu_info(recomputes_forks=True)]
)
def test_default_method_is_gambit_only_with_validated_scorer_and_prefix_cache(engine):
    assert (select_method({}), select_method({}, engines=[engine])) == ("gambit", "majority")


def test_gambit_option_without_method_selects_gambit():
    assert select_method({"warmup": 10}, engines=[CPU]) == "gambit"
    assert select_method({"vote": "score"}, engines=[CPU]) == "majority"


@pytest.mark.parametrize("method", [None, "gambit", "majority", "step", "adaptive-consistency"])
def test_effort_scales_default_trace_count(method):
    low, medium, high = (
        resolve_settings({"method": method, "effort": name}).traces for name in ("low", "medium", "high")
    )
    assert (low, medium, high) == (medium // 2, resolve_settings({"method": method}).traces, 2 * medium)
    assert select_method({"method": method, "effort": "high"}) == (method or "gambit")
    assert resolve_settings({"method": method, "effort": "high", "traces": 5}).traces == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "paper"}, "warmup is 12,000 and max_tokens is 512"),
        ({"warmup": 100, "max_tokens": 100}, "warmup is 100 and max_tokens is 100"),
        ({"interval": 600}, "interval is 600 and max_tokens is 512"),
        ({"floor": 0.2}, "'floor' needs a trained scorer"),
        ({"explore": 0.25}, "needs a distiller slot"),
        ({"distiller": "batch"}, "'distiller' needs 'explore'"),
    ],
)
def test_ineffective_options_are_rejected(options, message):
    with pytest.raises(InvalidInput, match=message):
        resolve_settings(options, model=DEFAULT_CPU_MODEL, engines=[CPU])


def test_paper_preset_applies_on_any_engine_unless_overridden():
    settings = resolve_settings({"preset": "paper", "max_tokens": 20_000})
    assert (settings.traces, settings.swap, settings.interval, settings.warmup) == (256, 16, 200, 12_000)
    assert resolve_settings({"preset": "paper", "traces": 6}).traces == 6


def test_default_options_fill_only_omitted_options():
    operator_settings = {"default_options": {"method": "majority", "traces": 6, "top_k": 7, "vote": "score"}}
    settings = resolve_settings({}, **operator_settings)
    assert (select_method({}, **operator_settings), settings.traces, settings.top_k) == ("majority", 6, 7)
    assert settings.vote == "score"
    settings = resolve_settings({"method": "deepconf", "top_k": 0, "effort": "high"}, **operator_settings)
    assert (settings.traces, settings.top_k, settings.vote) == (12, 0, None)
    assert (
        resolve_settings({}, engines=[CPU], default_options={"max_tokens": 10**6}).max_tokens
        == 8192 - PROMPT_TOKENS
    )


def test_caps_lower_defaults_and_reject_larger_requests():
    assert resolve_settings({"effort": "high"}, max_traces=10).traces == 10
    settings = resolve_settings({}, max_budget=300_000)
    assert (settings.budget, settings.traces) == (300_000, 5)
    for options in ({"traces": 11}, {"preset": "paper"}, {"budget": 300_001}):
        with pytest.raises(InvalidInput, match=r"this service allows at most (10|300,000)$"):
            resolve_settings(options, max_traces=10, max_budget=300_000)


def test_invalid_default_options_are_rejected_at_startup():
    with pytest.raises(InvalidInput, match=r"default_options\.traces is 9, which exceeds max_traces=8"):
        resolve_settings({}, default_options={"traces": 9}, max_traces=8)
    with pytest.raises(StartupError, match="default_options: unknown method 'best'"):
        resolve_settings({}, default_options={"method": "best"})


def test_paper_preset_with_greedy_sampling_runs_one_trace():
    assert resolve_settings({"preset": "paper", "temperature": 0}).traces == 1


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("engine", [H100, make_gpu_info(scores_are_probabilities=False)])
@pytest.mark.parametrize("options", [{}, {"effort": "high", "stop": ["."], "n": 1, "budget": 10**6}])
def test_settings_of_result_resolve_to_themselves_with_other_defaults(method, engine, options):
    settings = resolve_settings({"method": method, **options}, engines=[engine])
    repeated_options = {"method": method, **json.loads(settings.model_dump_json())}
    assert (
        resolve_settings(repeated_options, model="unknown", engines=[engine], typical_length=99) == settings
    )
