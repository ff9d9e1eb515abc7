import json
import socket
from contextlib import suppress

import httpx
import openai
import psutil
import pytest

from benchmarks.invariants import check_result
from thoughtbeam import Result

SHORT_QUERY = {"question": "What is 2 + 3?", "method": "majority", "traces": 2, "max_tokens": 8, "seed": 1}
# This search runs for minutes unless it is cancelled.
LONG_QUERY = {
    "question": "Write a long story.",
    "method": "majority",
    "traces": 8,
    "temperature": 5,
    "top_k": 0,
}
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def sdk(service):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key=service.key, max_retries=0) as client:
        yield client


def test_health_and_status(service):
    assert httpx.get(f"{service.url}/healthz").status_code == 200
    engines = service.http.get("/v1/status").json()["engines"]
    assert len({engine["id"] for engine in engines}) == 2
    assert {engine["pid"] for engine in engines} < {
        process.pid for process in service.process.list_descendants()
    }
    assert {engine["attention"] for engine in engines} == {"shared-prefix"}


def test_everything_listens_on_loopback(service):
    addresses = set()
    for process in service.process.list_descendants():
        with suppress(psutil.NoSuchProcess):
            addresses |= {
                connection.laddr.ip
                for connection in process.net_connections()
                if connection.status == psutil.CONN_LISTEN
            }
    assert {address.removeprefix("::ffff:") for address in addresses} - {"::1"} == {"127.0.0.1"}


def test_streamed_and_unary_results_match(service):
    unary_result = Result.model_validate(service.http.post("/v1/solve", json=SHORT_QUERY).json())
    check_result(unary_result)
    assert (unary_result.scorer, unary_result.answer, unary_result.usage.generated_tokens) == (
        "confidence",
        None,
        16,
    )
    lines = service.http.post("/v1/solve", json={**SHORT_QUERY, "stream": True}).text.split("\n\n")
    *progress, streamed = (json.loads(line.removeprefix("data: ")) for line in lines if line)
    assert {event["event"] for event in progress} == {"progress"}
    assert streamed["usage"].pop("gpu_seconds") > 0
    assert (streamed["text"], streamed["usage"]) == (
        unary_result.text,
        unary_result.usage.model_dump(exclude={"gpu_seconds"}),
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("overrides", "status", "expected_message"),
    [
        ({"question": "word " * 9000}, 400, "too long for the model's context of 8,192 tokens"),
        ({"question": "word " * 2_000_000}, 413, "over the limit of 8 MiB"),
        ({"beams": 3}, 400, "unknown option 'beams'"),
    ],
)
def test_bad_request_gets_one_clear_message(service, overrides, status, expected_message, stream):
    response = service.http.post("/v1/solve", json={**SHORT_QUERY, **overrides, "stream": stream})
    assert response.status_code == status and expected_message in response.json()["error"]["message"]
    assert "Traceback" not in response.text


@pytest.mark.parametrize(
    ("method", "path"),
    [("GET", "status"), ("GET", "models"), ("POST", "solve"), ("POST", "chat/completions")],
)
def test_every_route_needs_the_key(service, method, path):
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert (
            httpx.request(method, f"{service.url}/v1/{path}", headers=headers, json=SHORT_QUERY).status_code
            == 401
        )


def test_progress_seconds_sets_the_event_interval(service):
    body = {**SHORT_QUERY, "stream": True, "progress_seconds": 60}
    assert service.http.post("/v1/solve", json=body).text.count('"event":"progress"') == 1
    assert "progress_seconds" in service.http.post("/v1/solve", json={**body, "progress_seconds": 0}).text


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_frees_the_traces(service, stream):
    body = {**LONG_QUERY, "stream": stream, "progress_seconds": 60}
    request = service.http.build_request("POST", "/v1/solve", json=body)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection((request.url.host, request.url.port)) as connection:
        connection.sendall(f"POST /v1/solve HTTP/1.1\r\n{head}\r\n".encode() + request.content)
        service.wait_until_busy()
    service.wait_until_idle()


def test_streamed_and_unary_chat_completions_match(service, sdk):
    request = {"messages": MESSAGES, "temperature": 0, "extra_body": {"search": {"stride": 16}}}
    response = sdk.chat.completions.create(model=service.model, max_tokens=60, **request)
    (choice,) = response.choices
    assert "Paris" in choice.message.content and "<|" not in choice.message.content
    assert (choice.finish_reason, response.search["method"]) == ("stop", "majority")
    assert response.usage.completion_tokens == response.search["usage"]["generated_tokens"]

    with sdk.chat.completions.stream(
        model=f"{service.model}:majority", stream_options={"include_usage": True}, **request
    ) as stream:
        streamed = stream.get_final_completion()
    assert (streamed.choices[0].message.content, streamed.choices[0].finish_reason) == (
        choice.message.content,
        "stop",
    )
    assert streamed.usage.total_tokens > streamed.usage.prompt_tokens == response.usage.prompt_tokens

    assert (
        sdk.chat.completions.create(model=service.model, max_completion_tokens=2, **request)
        .choices[0]
        .finish_reason
        == "length"
    )


def test_chat_errors_name_the_unsupported_field(service, sdk):
    assert service.model in [model.id for model in sdk.models.list()]
    with pytest.raises(openai.NotFoundError, match="'gpt' is not served"):
        sdk.chat.completions.create(model="gpt", messages=MESSAGES)
    with pytest.raises(openai.BadRequestError, match="'tool_choice' demands a tool call"):
        sdk.chat.completions.create(
            model=service.model,
            messages=MESSAGES,
            tools=[{"type": "function", "function": {"name": "f"}}],
            tool_choice="required",
        )
    with pytest.raises(openai.BadRequestError, match="image_url"):
        sdk.chat.completions.create(
            model=service.model, messages=[{"role": "user", "content": [{"type": "image_url"}]}]
        )
