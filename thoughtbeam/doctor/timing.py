"""Times calls on a device, and measures their peak memory."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch

_GPU_REPEATS, _GPU_CALLS = 5, 20


def time_calls(calls: Mapping[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    """Return each call's median seconds. The calls are interleaved, so that drift affects them equally."""
    repeat_count, call_count = (_GPU_REPEATS, _GPU_CALLS) if device.type == "cuda" else (1, 1)
    synchronize = torch.get_device_module(device).synchronize
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    for repeat in range(repeat_count):
        for name in list(calls)[:: -1 if repeat % 2 else 1]:
            synchronize()
            start_time = time.perf_counter()
            for _ in range(call_count):
                calls[name]()
            synchronize()
            seconds[name].append((time.perf_counter() - start_time) / call_count)
    return {name: median(samples) for name, samples in seconds.items()}


def measure_peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """Return the memory that `call` makes torch's allocator reserve, over all streams. It is 0 on a CPU."""
    if device.type != "cuda":
        call()
        return 0
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_reserved()
    call()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_reserved() - initial_bytes
