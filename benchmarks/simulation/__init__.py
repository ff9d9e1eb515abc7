"""Simulated engines: the real engine logic over decoders that have no model."""
