"""Implements `Decoder` on vLLM. No other package imports vllm or depends on its internals."""
