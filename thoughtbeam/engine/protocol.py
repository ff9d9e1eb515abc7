"""What a coordinator and an engine agree on besides the messages of engine.proto."""

import hmac
import secrets
from array import array
from collections.abc import Mapping, Sequence

import numpy as np

from thoughtbeam.protos import engine_pb2 as pb

TOKEN_COST_IN_KV_READS = 256
"""A token's matrix products take about as long as attending to this many tokens. It is an estimate."""

COORDINATOR_ID_KEY = "thoughtbeam-coordinator"
_PROTOCOL_KEY = "thoughtbeam-protocol"
_SECRET_KEY = "thoughtbeam-secret"
_COUNTER_BITS = 44

# A batch of forks carries each child's whole prefix, so messages have no size limit.
_SIZE_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
# Keepalive pings detect a frozen peer, whose socket stays open.
_KEEPALIVE_OPTIONS = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]
CLIENT_OPTIONS = [*_SIZE_OPTIONS, *_KEEPALIVE_OPTIONS, ("grpc.enable_http_proxy", 0)]
SERVER_OPTIONS = [*_SIZE_OPTIONS, *_KEEPALIVE_OPTIONS, ("grpc.http2.max_ping_strikes", 0)]


def generate_coordinator_id() -> int:
    """Return a random id, which fills the high bits of that coordinator's trace keys and search ids."""
    return secrets.randbits(63 - _COUNTER_BITS)


def get_first_key(coordinator_id: int) -> int:
    return coordinator_id << _COUNTER_BITS


def get_coordinator_id(key: int) -> int:
    return key >> _COUNTER_BITS


def build_metadata(engine: pb.EngineInfo, coordinator_id: int) -> tuple[tuple[str, str], ...]:
    return (
        (_PROTOCOL_KEY, str(pb.PROTOCOL_CURRENT)),
        (_SECRET_KEY, engine.secret),
        (COORDINATOR_ID_KEY, str(coordinator_id)),
    )


def validate_metadata(metadata: Mapping[str, str], engine: pb.EngineInfo) -> str | None:
    """Return the reason to refuse a call that has this metadata, or None to accept it."""
    if not hmac.compare_digest(metadata.get(_SECRET_KEY, "").encode(), engine.secret.encode()):
        return "wrong secret"
    if (version := metadata.get(_PROTOCOL_KEY)) != str(engine.protocol):
        return f"the engine speaks protocol {engine.protocol}, not {version}"
    return None


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return np.asarray(tokens, "<u4").tobytes()


def unpack_tokens(packed_tokens: bytes) -> "array[int]":
    return array("i", np.frombuffer(packed_tokens, "<u4").astype(np.intc).tobytes())
