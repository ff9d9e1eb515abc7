"""Scales the engines to the KV memory and batch slots that running and queued searches need."""

from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from thoughtbeam.actors.engine import TARGET_ENGINE_COUNT
from thoughtbeam.settings import Settings

_SCALE_UP_SECONDS = 10  # A shorter burst is over before a model loads.


def build_autoscaling_config(settings: Settings) -> AutoscalingConfig:
    return AutoscalingConfig(
        min_replicas=settings.engines or 1,
        max_replicas=settings.max_engines,
        metrics_interval_s=1,
        look_back_period_s=3,
        upscale_delay_s=min(_SCALE_UP_SECONDS, settings.scale_down_seconds),
        downscale_delay_s=settings.scale_down_seconds,
        policy=AutoscalingPolicy(policy_function=f"{__name__}:{compute_target_replicas.__name__}"),
    )


def compute_target_replicas(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Return the coordinator's latest target, which the engines report to Serve as their own metric."""
    reports = (context.raw_metrics or {}).get(TARGET_ENGINE_COUNT, {}).values()
    latest = max(
        (series[-1] for series in reports if series), key=lambda sample: sample.timestamp, default=None
    )
    return max(1, round(latest.value)) if latest else context.target_num_replicas, {}
