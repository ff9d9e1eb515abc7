"""Sets the environment variables that vLLM reads when it is imported."""

import os
from typing import Literal

Device = Literal["cuda", "cpu"]

_CPU_ENGINE_VARIABLE = "THOUGHTBEAM_CPU_ENGINE"


def configure_process(device: Device, threads: int) -> None:
    """Configure this process to run an engine. It cannot use vLLM in any other way afterwards."""
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        VLLM_USE_FLASHINFER_SAMPLER="0",  # We use our own sampler, and FlashInfer's may need nvcc.
    )
    if device == "cpu":
        os.environ.update(
            {_CPU_ENGINE_VARIABLE: "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(threads)}
        )


def platform_plugin() -> str | None:
    """Return the class path of our CPU platform in a CPU engine's process, and None in any other.

    This is a `vllm.platform_plugins` entry point, so every process that imports vLLM calls it.
    """
    return (
        "thoughtbeam.engine.vllm_backend.cpu.platform.NumpyCpuPlatform"
        if _CPU_ENGINE_VARIABLE in os.environ
        else None
    )
