import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import thoughtbeam
from thoughtbeam.protos import search_pb2 as pb
from thoughtbeam.protos.search_pb2_grpc import SearchStub

SHORT_QUERY = {"question": "What is 2 + 3?", "method": "single", "max_tokens": 8, "seed": 2**62, "top_k": 0}


@pytest.fixture
def channel(service):
    with grpc.insecure_channel(service.grpc_address) as grpc_channel:
        yield grpc_channel


def get_calls(channel, key):
    stub, metadata = SearchStub(channel), [("authorization", f"Bearer {key}")]
    return (
        lambda **query: stub.Solve(pb.Query(**query), metadata=metadata),
        lambda **query: list(stub.Stream(pb.Query(**query), metadata=metadata))[-1].result,
    )


def test_grpc_result_matches_http(service, channel):
    def get_reproducible_fields(result):
        traces = [
            trace.model_dump(include={"seed", "tokens", "status", "token_ids", "text"})
            for trace in result.traces
        ]
        assert 0 < result.usage.decode_steps <= result.usage.generated_tokens
        timed_fields = {"seconds": True, "traces": True, "usage": {"decode_steps", "gpu_seconds"}}
        # Protobuf omits the null options of other methods, which JSON lists.
        return result.model_dump(exclude=timed_fields, exclude_none=True), traces

    expected = thoughtbeam.connect(service.url, service.key).solve(**SHORT_QUERY, detail=True)
    for call in get_calls(channel, service.key):
        message = call(**SHORT_QUERY, detail=True)
        fields = MessageToDict(
            message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )
        fields["settings"].pop("stop")
        assert fields["settings"].pop("custom_options") == {}
        fields["traces"] = [
            {"parent": None, "answer": None, "score": None, **trace, "thoughts": None}
            for trace in fields["traces"]
        ]
        assert get_reproducible_fields(
            thoughtbeam.Result.model_validate({"answer": None, **fields})
        ) == get_reproducible_fields(expected)


@pytest.mark.parametrize(
    ("overrides", "key", "code"),
    [
        ({}, "wrong", grpc.StatusCode.UNAUTHENTICATED),
        ({"method": "best"}, None, grpc.StatusCode.INVALID_ARGUMENT),
        ({"traces": 2000}, None, grpc.StatusCode.INVALID_ARGUMENT),
        ({"question": "word " * 200_000}, None, grpc.StatusCode.INVALID_ARGUMENT),
    ],
)
def test_grpc_errors_match_http(service, channel, overrides, key, code):
    key = key or service.key
    response = service.http.post(
        "/v1/solve", json=SHORT_QUERY | overrides, headers={"Authorization": f"Bearer {key}"}
    )
    for call in get_calls(channel, key):
        with pytest.raises(grpc.RpcError) as exception_info:
            call(**SHORT_QUERY | overrides)
        assert (exception_info.value.code(), exception_info.value.details()) == (
            code,
            response.json()["error"]["message"],
        )


def test_transport_refuses_a_message_over_the_limit_before_authentication(channel):
    for call in get_calls(channel, "wrong"):
        with pytest.raises(grpc.RpcError, match=r"(?s)RESOURCE_EXHAUSTED.*vs. 8388608"):
            call(question="word " * 2_000_000)


@pytest.mark.parametrize("method", ["Solve", "Stream"])
def test_cancellation_frees_the_traces(service, channel, method):
    stub = SearchStub(channel)
    query = pb.Query(question="Write a long story.", method="majority", temperature=5, top_k=0)
    start = stub.Solve.future if method == "Solve" else stub.Stream
    call = start(query, metadata=[("authorization", f"Bearer {service.key}")])
    service.wait_until_busy()
    call.cancel()
    service.wait_until_idle()


def test_reflection_describes_the_service(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "thoughtbeam.v1.Search" in database.get_services()
    (service_descriptor,) = database.FindFileContainingSymbol("thoughtbeam.v1.Search").service
    assert {method.name for method in service_descriptor.method} == {
        "Solve",
        "Stream",
        "Submit",
        "GetSearch",
        "StreamSearch",
        "ListSearches",
        "CancelSearch",
        "DeleteSearch",
    }


def test_questions_and_answers_stay_out_of_the_logs(service, channel):
    echo = {
        "messages": [{"role": "user", "content": "Repeat this word: zebra"}],
        "temperature": 0,
        "max_tokens": 20,
    }
    assert "zebra" in service.http.post("/v1/chat/completions", json=echo).text.lower()
    for call in get_calls(channel, service.key):
        with pytest.raises(grpc.RpcError, match="unknown method 'zebra'"):
            call(question="zebra", method="zebra")
    logs = [path for path in service.log_directory.rglob("*") if path.is_file()]
    assert any("gateway" in path.name for path in logs)
    assert [path.name for path in logs if b"zebra" in path.read_bytes().lower()] == []
