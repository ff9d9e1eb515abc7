"""Runs traces on one device, and serves the gRPC stream through which the coordinator controls them.

Only `vllm_backend` imports vLLM or torch. The other modules run on any `Decoder`.
"""
