"""Checks that take milliseconds and need no torch. `doctor` reports them, and a start runs them first."""

import logging
import os
import shutil
import sysconfig
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import pynvml
from pydantic import Field

from thoughtbeam.errors import StartupError
from thoughtbeam.models.files import CONFIDENCE, ModelFiles
from thoughtbeam.models.tuning_file import load_tuning
from thoughtbeam.schema.base import StrictModel
from thoughtbeam.settings import Settings

logger = logging.getLogger(__name__)

_MIN_CUDA_MAJOR, _MIN_DRIVER_MAJOR = 13, 580  # The torch and vLLM wheels are built for CUDA 13.
_MIN_COMPUTE_CAPABILITY, _FLASH_COMPUTE_CAPABILITY = (7, 5), (8, 0)
_MIN_FREE_BYTES = 2 << 30


class Check(StrictModel):
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    advice: str | None = None
    """What to do about a warning or a failure."""
    measurements: dict[str, float] = Field(default_factory=dict)

    def format_message(self) -> str:
        return f"{self.detail}. {self.advice}" if self.advice else self.detail


class Gpu(NamedTuple):
    name: str
    compute_capability: tuple[int, int]
    total_bytes: int
    free_bytes: int
    driver_version: str
    cuda_version: tuple[int, int]
    """The newest version that the driver supports."""


def list_gpus() -> list[Gpu]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES leaves, from the driver's library, which needs no CUDA."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            identifiers = [name.strip() for name in visible.split(",") if name.strip()]
            handles = [
                handle
                for index, handle in enumerate(handles)
                if str(index) in identifiers
                or pynvml.nvmlDeviceGetUUID(handle).startswith(tuple(identifiers))
            ]
        cuda_major, remainder = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
        driver = pynvml.nvmlSystemGetDriverVersion(), (cuda_major, remainder // 10)
        return [
            Gpu(
                pynvml.nvmlDeviceGetName(handle),
                tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
                *_get_memory_bytes(handle),
                *driver,
            )
            for handle in handles
        ]
    finally:
        pynvml.nvmlShutdown()


def _get_memory_bytes(handle: object) -> tuple[int, int]:
    """Return the total and the free memory. A GPU that shares the host's memory reports none of its own."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        return memory.total, memory.free
    except pynvml.NVMLError:
        return psutil.virtual_memory().total, psutil.virtual_memory().available


def check_host(gpus: list[Gpu]) -> list[Check]:
    if not gpus:
        return [
            Check(
                name="driver", status="skipped", detail="No NVIDIA GPU is visible, so engines run on the CPU"
            ),
            Check(name="compiler", status="skipped", detail="A CPU engine needs no compiler"),
            _check_memory("host", psutil.virtual_memory().total, psutil.virtual_memory().available),
        ]
    emptiest_gpu = max(gpus, key=lambda gpu: gpu.free_bytes)
    return [
        _check_driver(gpus[0]),
        _check_gpu_model(min(gpus, key=lambda gpu: gpu.compute_capability), len(gpus)),
        _check_compiler(),
        _check_memory("GPU", emptiest_gpu.total_bytes, emptiest_gpu.free_bytes),
    ]


def require_host() -> None:
    """Raise `StartupError`, with the advice of each failed check, if no engine could start on this host."""
    if failures := [check for check in check_host(list_gpus()) if check.status == "failed"]:
        raise StartupError(" ".join(check.format_message() for check in failures))


def log_model_warnings(files: ModelFiles, settings: Settings) -> None:
    """Log what the model runs without. Raises `StartupError` if its scorer or tuning does not fit it."""
    checks = [check_profile(files, settings)]
    if settings.scorer != CONFIDENCE:
        checks.append(check_scorer(files, read_file=settings.scorer is not None))
    if load_tuning(settings.tuning, files) and files.scorer is None:
        checks = checks[:1]  # The warning about the scorer would name the wrong default method.
    for check in checks:
        if check.status == "warning":
            logger.warning(check.format_message())


def check_scorer(files: ModelFiles, read_file: bool = True) -> Check:
    """Raises `StartupError` if the scorer does not fit the model. Reading the file imports torch."""
    fallback = "so the default method is majority, which does not prune"
    advice = "Train a scorer with `thoughtbeam train-scorer`, and pass it as --scorer."
    if files.scorer is None:
        return Check(
            name="scorer", status="warning", detail=f"{files.name} has no scorer, {fallback}", advice=advice
        )
    config = files.read_config()
    if read_file and (hidden_size := config.get("text_config", config).get("hidden_size")):
        from thoughtbeam.sidecars.scorer_file import read_scorer

        if not read_scorer(files.scorer, hidden_size).is_validated:
            detail = f"The validation in {files.scorer.name} does not show that it beats chance, {fallback}"
            return Check(name="scorer", status="warning", detail=detail, advice=advice)
    return Check(name="scorer", status="ok", detail=files.scorer.name)


def check_profile(files: ModelFiles, settings: Settings) -> Check:
    sampling = ", ".join(f"{name}={value:g}" for name, value in files.profile.sampling._asdict().items())
    if files.profile.name:
        return Check(name="profile", status="ok", detail=f"{files.profile.name}: {sampling}")
    if settings.typical_length or files.scorer:
        return Check(name="profile", status="ok", detail=f"No profile; sampling with {sampling}")
    return Check(
        name="profile",
        status="warning",
        detail=f"{files.name} matches no profile, so it runs with {sampling} and an assumed trace length",
        advice="Set --typical-length to the median tokens in a trace, which sizes the default search.",
    )


def _check_driver(gpu: Gpu) -> Check:
    detail = "NVIDIA driver {} supports CUDA {}.{}".format(gpu.driver_version, *gpu.cuda_version)
    if gpu.cuda_version[0] >= _MIN_CUDA_MAJOR:
        return Check(name="driver", status="ok", detail=detail)
    return Check(
        name="driver",
        status="failed",
        detail=f"{detail}, but vLLM and torch need CUDA {_MIN_CUDA_MAJOR}",
        advice=f"Install driver {_MIN_DRIVER_MAJOR} or later, or put NVIDIA's cuda-compat libraries on "
        'LD_LIBRARY_PATH. To run on the CPU, set CUDA_VISIBLE_DEVICES="".',
    )


def _check_gpu_model(gpu: Gpu, gpu_count: int) -> Check:
    detail = "{} x {}, compute capability {}.{}".format(gpu_count, gpu.name, *gpu.compute_capability)
    if gpu.compute_capability >= _FLASH_COMPUTE_CAPABILITY:
        return Check(name="GPU", status="ok", detail=detail)
    if gpu.compute_capability >= _MIN_COMPUTE_CAPABILITY:
        advice = (
            "Shared-prefix attention needs 8.0 (A100, L4, RTX 30) or later; vLLM's attention runs instead."
        )
        return Check(name="GPU", status="warning", detail=detail, advice=advice)
    advice = "CUDA 13 needs 7.5 or later. Hide this GPU with CUDA_VISIBLE_DEVICES."
    return Check(name="GPU", status="failed", detail=detail, advice=advice)


def _check_compiler() -> Check:
    """Triton compiles a C extension for each kernel launcher."""
    candidates = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, candidates)), None)
    header = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")
    if compiler and header.is_file():
        return Check(name="compiler", status="ok", detail=f"{compiler}, with {header}")
    missing = [f"a C compiler ({' or '.join(candidates)})"] * (not compiler) + [str(header)] * (
        not header.is_file()
    )
    return Check(
        name="compiler",
        status="failed",
        detail=f"Triton needs {' and '.join(missing)}, which this host lacks",
        advice=f"On Debian or Ubuntu: apt-get install gcc python{sysconfig.get_python_version()}-dev.",
    )


def _check_memory(kind: str, total_bytes: int, free_bytes: int) -> Check:
    is_enough = free_bytes >= _MIN_FREE_BYTES
    return Check(
        name="memory",
        status="ok" if is_enough else "failed" if kind == "GPU" else "warning",
        detail=f"{free_bytes / 2**30:.1f} of {total_bytes / 2**30:.1f} GiB of {kind} memory is free",
        advice=None if is_enough else f"Stop the processes that hold {kind} memory.",
        measurements={"total_bytes": total_bytes, "free_bytes": free_bytes},
    )
