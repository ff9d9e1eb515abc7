"""Shared-prefix attention for GPUs and CPUs, and CPU kernels for other layers. No module imports vLLM."""
