"""Tests the protocol and secret checks between the coordinator and an engine."""

import grpc
import pytest

from benchmarks.simulation.cluster import make_query, start_cluster
from thoughtbeam.engine import protocol
from thoughtbeam.errors import Unavailable
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.protos.engine_pb2_grpc import EngineStub

pytestmark = pytest.mark.anyio


async def test_stream_rejects_wrong_protocol_or_secret(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {}) as cluster:
        info = cluster.servers[0].info
        with pytest.raises(Unavailable, match=f"protocol {pb.PROTOCOL_CURRENT}, not 1"):
            cluster.coordinator.engine_pool.register_engine(pb.EngineInfo(id="new", protocol=1))
        (protocol_key, _), (secret_key, _), _ = valid_metadata = protocol.build_metadata(info, 0)
        for metadata, message in [
            ([valid_metadata[0], (secret_key, "wrong")], "secret"),
            ([(protocol_key, "1"), valid_metadata[1]], "not 1"),
        ]:
            async with grpc.aio.insecure_channel(info.address, protocol.CLIENT_OPTIONS) as channel:
                with pytest.raises(grpc.aio.AioRpcError, match=message):
                    await EngineStub(channel).Link(metadata=metadata).read()
        assert (await cluster.search(make_query())).usage.complete
