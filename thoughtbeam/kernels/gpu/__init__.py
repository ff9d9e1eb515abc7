"""Shared-prefix attention on a GPU, built on FlashAttention and Triton, and its start-up self-check."""
