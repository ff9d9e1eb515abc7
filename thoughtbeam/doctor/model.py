"""Checks which features a model supports, and estimates how many of its traces fit one engine."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from thoughtbeam.coordinator.defaults import Defaults
from thoughtbeam.coordinator.service_options import ServiceOptions
from thoughtbeam.doctor.preflight import Check, Gpu
from thoughtbeam.engine.environment import Device
from thoughtbeam.engine.vllm_backend.inspection import ModelSummary
from thoughtbeam.engine.vllm_backend.reasoning_formats import resolve_reasoning_format
from thoughtbeam.models.families import find_family
from thoughtbeam.models.files import ModelFiles
from thoughtbeam.models.tokenizer import ChatTokenizer, load_tokenizer
from thoughtbeam.models.trace_reader import TraceReader, get_reasoning_format
from thoughtbeam.models.tuning_file import load_tuning
from thoughtbeam.policies.registry import load_methods
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.schema.options import Options
from thoughtbeam.search.sizing import KvCost
from thoughtbeam.settings import Settings
from thoughtbeam.sidecars.distiller import BYTES_PER_HIDDEN_UNIT

_GPU_OVERHEAD_BYTES = 4 << 30  # Activations, CUDA graphs and the CUDA context.
_PROMPT_TOKENS = 200


def check_family(summary: ModelSummary) -> Check:
    if family := find_family(summary.model_type):
        detail = f"{family.name} ({family.layers}): {family.support}. It was {family.evidence}"
        return Check(name="family", status="ok", detail=detail)
    return Check(
        name="family",
        status="warning",
        detail=f"The model type {summary.model_type} is not among the families that were checked",
        advice="It may well work: an engine refuses at start-up a model that it cannot run.",
    )


def check_model_support(summary: ModelSummary, device: Device) -> Check:
    detail = f"{summary.architecture}, with a context of {summary.context_length:,} tokens"
    if device == "cpu" and (reason := summary.cpu_incompatibility):
        return Check(name="model", status="failed", detail=f"{detail}; {reason}", advice="Run it on a GPU.")
    if reason := summary.attention_incompatibility:
        advice = "It runs on vLLM's attention, which reads a shared prefix once for each trace."
        advice += " Gambit is refused: use majority or step." * summary.recomputes_forks
        return Check(name="model", status="warning", detail=f"{detail}; {reason}", advice=advice)
    return Check(name="model", status="ok", detail=f"{detail}; shared-prefix attention supports it")


def check_capacity(
    summary: ModelSummary, files: ModelFiles, settings: Settings, gpus: list[Gpu], has_validated_scorer: bool
) -> Check:
    kv_bytes = summary.kv_cache_bytes
    if kv_bytes is None:
        gpu = max(gpus, key=lambda gpu: gpu.free_bytes)
        distiller_bytes = settings.distillers * BYTES_PER_HIDDEN_UNIT * summary.hidden_size
        weight_bytes = _count_weight_bytes(files, summary.attention_shape.dtype)
        usable_bytes = min(gpu.free_bytes, int(summary.memory_fraction * gpu.total_bytes))
        kv_bytes = usable_bytes - weight_bytes - distiller_bytes - _GPU_OVERHEAD_BYTES
        if kv_bytes < 2 * _PROMPT_TOKENS * summary.kv_bytes_per_token:
            return Check(
                name="capacity",
                status="failed",
                detail=f"The weights take {weight_bytes / 2**30:.1f} GiB, which leaves no KV cache in the "
                f"{usable_bytes / 2**30:.1f} GiB that an engine may use",
                advice="Choose a smaller or quantised model, or a larger GPU: a model must fit one GPU.",
            )
    kv_tokens = kv_bytes // summary.kv_bytes_per_token
    engine = pb.EngineInfo(
        device="cuda" if gpus else "cpu",
        kv_tokens=kv_tokens,
        cache_shape=summary.cache_shape,
        block_size=summary.attention_shape.block_size,
        max_traces=summary.max_traces,
        context_length=min(summary.context_length, kv_tokens),
        distillers=settings.distillers,
        reasoning_format=resolve_reasoning_format(
            settings.reasoning_format,
            load_tokenizer(files.directory),
            files.read_config().get("model_type", ""),
        ),
        recomputes_forks=summary.recomputes_forks,
        scores_are_probabilities=files.scorer is not None,
        scorer_is_validated=has_validated_scorer,
        typical_length=_read_typical_length(files, summary.hidden_size) if has_validated_scorer else None,
    )
    tuning = load_tuning(settings.tuning, files)
    service_options = ServiceOptions(settings, load_methods(settings.policies), tuning)
    policy_class, options = service_options.select_method(service_options.apply_defaults(Options()), engine)
    reader = TraceReader(ChatTokenizer(files.directory), get_reasoning_format(engine), prompt=())
    defaults = Defaults(files.profile, reader.expects_thinking(settings.reasoning_format), settings, tuning)
    trace_count = defaults.resolve_settings(policy_class, options, _PROMPT_TOKENS, [engine]).traces
    typical_length = defaults.get_typical_length([engine])
    fitting_count = kv_tokens // KvCost.from_info(engine).count_kv_tokens(typical_length)
    is_small = fitting_count < 4
    return Check(
        name="capacity",
        status="warning" if is_small else "ok",
        detail=f"An engine holds about {kv_tokens:,} KV tokens, or {fitting_count:,} traces "
        f"of {typical_length:,} tokens. The default search is "
        f"{options.method} with {trace_count} traces",
        advice="Traces will be evicted or recomputed. Use a larger GPU or a smaller model."
        if is_small
        else None,
        measurements={"kv_tokens": kv_tokens, "fitting_traces": fitting_count, "default_traces": trace_count},
    )


def _read_typical_length(files: ModelFiles, hidden_size: int) -> int | None:
    from thoughtbeam.sidecars.scorer_file import read_scorer

    return read_scorer(files.scorer, hidden_size).typical_length if files.scorer else None


def _count_weight_bytes(files: ModelFiles, dtype: torch.dtype) -> int:
    """Use the size of the weight files, or else their index's total, or else the unquantised parameters."""
    if file_bytes := sum(path.stat().st_size for path in files.directory.glob("*.safetensors")):
        return file_bytes
    index_path = files.directory / "model.safetensors.index.json"
    if index_path.is_file() and (
        size := json.loads(index_path.read_bytes()).get("metadata", {}).get("total_size")
    ):
        return int(size)
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(files.directory))
    return network.num_parameters() * dtype.itemsize
