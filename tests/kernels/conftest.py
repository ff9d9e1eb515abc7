import pytest
import torch

from tests.support.flash import run_reference_flash
from thoughtbeam.kernels.gpu import attention as gpu_attention


@pytest.fixture
def reference_flash_3(interpreted_kernels):
    """Return a FlashAttention 3 substitute. It syncs with the host, so no CUDA graph can capture it."""
    return gpu_attention.FlashAttention(run_reference_flash, version=3)


@pytest.fixture
def reference_flash_2(interpreted_kernels):
    return gpu_attention.FlashAttention(run_reference_flash, version=2)


@pytest.fixture
def flash(reference_flash_3):
    """Return vLLM's FlashAttention on a GPU, and the substitute otherwise."""
    if not torch.cuda.is_available():
        return reference_flash_3
    pytest.importorskip("vllm")
    from thoughtbeam.engine.vllm_backend.attention import get_vllm_flash_attention

    return get_vllm_flash_attention()
