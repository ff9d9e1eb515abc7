"""Provides CUDA side streams and copies that do not block the host. On a CPU they run synchronously."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def copy_to_device(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class AsyncHostCopy:
    """Starts a non-blocking device-to-host copy on the current stream."""

    def __init__(self, tensor: Tensor) -> None:
        self._host_tensor = tensor.to("cpu", non_blocking=True)
        self._copy_event = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def is_ready(self) -> bool:
        return self._copy_event is None or self._copy_event.query()

    def read(self) -> np.ndarray:
        """Wait for this copy's own event, since no other stream's event orders it, and return the array."""
        if self._copy_event is not None:
            self._copy_event.synchronize()
        return self._host_tensor.numpy()


class SideStream:
    def __init__(self, device: torch.device, high_priority: bool = False) -> None:
        self._stream = torch.cuda.Stream(device, priority=-high_priority) if device.type == "cuda" else None

    def launch(self, function: Callable[..., Tensor], *inputs: Tensor) -> AsyncHostCopy:
        """Queue `function(*inputs)` behind the current stream's work. Nothing may overwrite the inputs."""
        if self._stream is None:
            return AsyncHostCopy(function(*inputs))
        self._stream.wait_stream(torch.cuda.current_stream())
        for tensor in inputs:
            # This stops the caching allocator from reusing the memory before the side stream has read it.
            tensor.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            return AsyncHostCopy(function(*inputs))

    def join(self) -> None:
        """Make later work on the current stream wait for the work queued on this stream."""
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
