"""Runs the GPU model runner of vLLM's CUDA wheel, which has no CPU kernels, on a CPU."""
