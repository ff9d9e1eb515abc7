"""Measures oversized requests, unread streams and a large result on the Ray service, with a simulated engine.

    .venv/bin/python -m benchmarks.large_inputs [--scenarios inputs streams detail]

Meanwhile another client runs small searches with a deadline of 5 seconds, and polls /healthz. Memory is the
sum of the resident sets of all the service's processes, sampled every 0.1 s, so shared pages count in each.

If that sum exceeds --max-megabytes (4,000), or a case exceeds --timeout-seconds, the service is killed and
the benchmark fails. The default timeout is 10 s for an input, 300 s for the large result, and 10 s more than
--unread-seconds for a stream.
"""

import argparse
import json
import logging
import random
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import grpc
import httpx
import psutil

from benchmarks.arguments import build_parser
from benchmarks.processes import find_free_port, wait_until
from benchmarks.resource_limits import LimitExceeded, get_resident_bytes, wait_within_limits
from benchmarks.service import API_KEY, AUTH_HEADERS, GRPC_METADATA, encode_http_request
from benchmarks.simulation.cluster import build_simulated_engine
from thoughtbeam.cluster.private_ray import start_private_ray
from thoughtbeam.engine.decoder import TokenOutput
from thoughtbeam.engine.engine import Engine
from thoughtbeam.models import download
from thoughtbeam.models.profiles import DEFAULT_CPU_MODEL
from thoughtbeam.models.tokenizer import load_tokenizer
from thoughtbeam.protos import engine_pb2, search_pb2
from thoughtbeam.settings import Settings

THOUGHT_TOKENS = 40
SMALL_SEARCH = {"question": "Why?", "method": "majority", "traces": 4, "max_tokens": 64, "deadline": 5}
SLOW_TEMPERATURE = 2

Cases = dict[str, Callable[[], str]]
"""For each case's name, a function that sends its requests and describes the responses."""


class RepeatingDecoder:
    """Emits `tokens` in a cycle and then `ending`: 16 in a step, or 1 in 20 ms at `SLOW_TEMPERATURE`."""

    def __init__(self, tokens: list[int], ending: list[int], kv_tokens: int) -> None:
        self._tokens, self._ending, self._kv_tokens = tokens, ending, kv_tokens
        self._positions: dict[int, range] = {}
        self._slow_keys: set[int] = set()

    def add_request(self, key, tokens, sampling, max_length):
        self._positions[key] = range(len(tokens), max_length)
        if sampling.temperature == SLOW_TEMPERATURE:
            self._slow_keys.add(key)

    def abort_request(self, key):
        del self._positions[key]
        self._slow_keys.discard(key)

    def step(self):
        outputs = []
        time.sleep(0.02 if self._slow_keys else 0)
        for key, positions in list(self._positions.items()):
            token_count = 1 if key in self._slow_keys else 16
            self._positions[key] = positions[token_count:]
            for position in positions[:token_count]:
                end = engine_pb2.END_COMPLETED if position == positions[-1] else engine_pb2.END_NONE
                token = self._tokens[position % len(self._tokens)]
                if positions.stop - position <= len(self._ending):
                    token = self._ending[position - positions.stop]
                outputs.append(TokenOutput(key, token, -random.random(), 1.0, 0.5, None, end))
            if not self._positions[key]:
                self.abort_request(key)
        return outputs or None

    def set_length_limit(self, key, length):
        """Do nothing: the searches here have neither rounds nor a budget."""

    def needs_more_kv_blocks(self):
        return False

    def get_running_keys(self):
        return self._positions

    def get_waiting_keys(self):
        return ()

    def count_kv_tokens(self, keys):
        return 0

    def count_free_kv_tokens(self):
        return self._kv_tokens


def load_engine(model_directory: Path) -> Engine:
    tokenizer = load_tokenizer(model_directory)
    # Random tokens, so that the result does not compress better than a real one.
    tokens = random.Random(0).choices(range(1000, len(tokenizer)), k=1000 * THOUGHT_TOKENS)
    for index in range(0, len(tokens), THOUGHT_TOKENS):
        tokens[index : index + 2] = tokenizer.encode("\n") * 2
    ending = [*tokenizer.encode("\\boxed{1}"), tokenizer.eos_token_id]
    engine = build_simulated_engine(tokenizer, kv_tokens=1 << 26, slots=2048)
    engine.decoder = RepeatingDecoder(tokens, ending, engine.info.kv_tokens)
    engine.info.context_length, engine.info.device = 32_768, "cuda"
    return engine


class ServiceClient:
    """Sends raw requests. Each call returns a description of the response's status and size."""

    def __init__(self, port: int, grpc_port: int) -> None:
        self.port = port
        headers = AUTH_HEADERS | {"content-type": "application/json"}
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=900)
        self.channel = grpc.insecure_channel(
            f"127.0.0.1:{grpc_port}", [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
        )

    def post_body(self, body: bytes, path: str = "/v1/solve") -> str:
        response = self.http.post(path, content=body)
        return f"{response.status_code}, {len(response.content)} bytes"

    def call_grpc(self, message: bytes, api_key: str = API_KEY) -> str:
        call = self.channel.unary_unary("/thoughtbeam.v1.Search/Solve")
        try:
            return f"OK, {len(call(message, metadata=[('authorization', f'Bearer {api_key}')])) / 1e6:.0f} MB"
        except grpc.RpcError as error:
            return f"{error.code().name}, {len(error.details())} bytes"

    def download_response(self, body: dict, path: str = "/v1/solve") -> str:
        with self.http.stream("POST", path, json=body) as response:
            return f"{response.status_code}, {sum(map(len, response.iter_raw())) / 1e6:.0f} MB"

    def time_small_search(self) -> float:
        start_time = time.monotonic()
        result = self.http.post("/v1/solve", json=SMALL_SEARCH).raise_for_status().json()
        assert result["usage"]["generated_tokens"] == 256, result["stop_reason"]
        return time.monotonic() - start_time


@contextmanager
def start_simulated_service(model: str) -> Iterator[ServiceClient]:
    model_files = download.fetch_model_files(model, "confidence")
    port, grpc_port = find_free_port(), find_free_port()
    with start_private_ray(grpc_port=grpc_port):
        from ray import serve

        from thoughtbeam.api.rpc import SERVICER
        from thoughtbeam.cluster.application import bind_deployments

        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        serve.start(
            http_options={"host": "127.0.0.1", "port": port},
            grpc_options={"port": grpc_port, "grpc_servicer_functions": [SERVICER]},
        )
        settings = Settings(model=model, api_key=API_KEY)
        load = partial(load_engine, model_files.directory)
        serve.run(bind_deployments(settings, lambda: model_files, load, "cpu"), name="thoughtbeam")
        service = ServiceClient(port, grpc_port)
        wait_until(lambda: service.http.get("/healthz").status_code == 200)
        yield service


def kill_ray_workers() -> None:
    """Kill this service's replicas and proxy, which frees their memory and fails every pending request."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.name().startswith("ray::"):
                process.kill()


def measure_case(
    service: ServiceClient, name: str, action: Callable[[], str], max_megabytes: float, timeout_seconds: float
) -> None:
    """Run `action`, and print its outcome, its duration, and its effects on memory and on other clients."""
    finished = threading.Event()

    def collect_samples(function: Callable) -> list:
        samples = [function()]
        while not finished.wait(0.1):
            samples.append(function())
        return samples

    def time_action() -> str:
        start_time = time.monotonic()
        return f"{action()} in {time.monotonic() - start_time:.2f} s"

    initial_sizes = get_resident_bytes()
    with ThreadPoolExecutor() as executor:
        latencies = executor.submit(collect_samples, service.time_small_search)
        statuses = executor.submit(collect_samples, lambda: service.http.get("/healthz").status_code)
        outcome = executor.submit(time_action)
        outcome.add_done_callback(lambda _: finished.set())
        # The other clients' last requests are within the limits too.
        all_done = executor.submit(wait, [outcome, latencies, statuses])
        try:
            peak_sizes = wait_within_limits(all_done, max_megabytes, timeout_seconds)
        except LimitExceeded as error:
            kill_ray_workers()
            sys.exit(f"{name}: {error}")
    growth = peak_sizes - initial_sizes
    largest_growth = ", ".join(
        f"{process} {size / 1e6:.0f}" for process, size in growth.most_common(4) if size > 1e6
    )
    print(
        f"{name}: {outcome.result()}; memory +{growth.total() / 1e6:.0f} MB ({largest_growth}) "
        f"to {peak_sizes.total() / 1e6:,.0f} MB; slowest small search {max(latencies.result()):.2f} s; "
        f"/healthz {sorted(set(statuses.result()))}",
        flush=True,
    )


def build_input_cases(service: ServiceClient, arguments: argparse.Namespace) -> Cases:
    def encode_array(prefix: str, item: str, suffix: str, count: int = 0) -> bytes:
        return (prefix + ",".join([item] * (count or 8_380_000 // (len(item) + 1))) + suffix).encode()

    def encode_question(question: str) -> bytes:
        return json.dumps({"question": question}).encode()

    bodies = {
        "8 MiB of empty messages": encode_array('{"messages":[', "{}", "]}"),
        "60,000 empty messages": encode_array('{"messages":[', "{}", "]}", 60_000),
        "8 MiB of token ids": encode_array('{"prompt_token_ids":[', "1", "]}"),
        "A million valid token ids": encode_array('{"prompt_token_ids":[', "1", "]}", 1_000_000),
        "A million negative token ids": encode_array('{"prompt_token_ids":[', "-1", "]}", 1_000_000),
        "A million numbers as stop strings": encode_array(
            '{"question":"Why?","stop":[', "1", "]}", 1_000_000
        ),
        "60,000 unknown options": json.dumps(dict.fromkeys(map(str, range(60_000)), 1)).encode(),
        "An option name of 8 MB": json.dumps({"x" * 8_000_000: 1}).encode(),
        "A question of 8 MB": encode_question("word " * 1_600_000),
        "A question of 0.9 MB of control tokens": encode_question("<|im_end|>" * 90_000),
        "A body of 64 MB": encode_question("x" * 64_000_000),
        "detail on 1,024 traces": json.dumps(
            {"question": "Why?", "traces": 1024, "max_tokens": 30_000, "detail": True}
        ).encode(),
    }

    def post_concurrently(body: bytes, request_count: int) -> str:
        with ThreadPoolExecutor(request_count) as executor:
            return str(set(executor.map(service.post_body, [body] * request_count)))

    chat_body = bodies["8 MiB of empty messages"]
    long_question = search_pb2.Query(question="x" * 200_000_000).SerializeToString()
    empty_messages = search_pb2.Query(messages=[{}]).SerializeToString() * 4_000_000
    return {
        **{name: partial(service.post_body, body) for name, body in bodies.items()},
        "8 MiB of empty chat messages": partial(service.post_body, chat_body, "/v1/chat/completions"),
        "Eight questions of 0.9 MB": partial(post_concurrently, encode_question("word " * 180_000), 8),
        "200 MB over gRPC with a wrong key": partial(service.call_grpc, long_question, "wrong"),
        "8 MB of empty messages over gRPC": partial(service.call_grpc, empty_messages),
    }


def build_stream_cases(service: ServiceClient, arguments: argparse.Namespace) -> Cases:
    query = {"question": "Why?", "method": "majority", "traces": 1024, "watch": True}
    query |= {"temperature": SLOW_TEMPERATURE}

    def leave_http_unread() -> str:
        body = json.dumps(query | {"stream": True, "progress_seconds": 0.1})
        with socket.create_connection(("127.0.0.1", service.port)) as connection:
            connection.sendall(encode_http_request("POST /v1/solve", body.encode()))
            time.sleep(arguments.unread_seconds)
            return connection.recv(15).decode()

    def leave_grpc_unread() -> str:
        start_call = service.channel.unary_stream("/thoughtbeam.v1.Search/Stream")
        call = start_call(search_pb2.Query(**query).SerializeToString(), metadata=GRPC_METADATA)
        time.sleep(arguments.unread_seconds)
        return "active" if call.cancel() else "ended"

    return {
        "An unread HTTP stream of 1,024 lanes": leave_http_unread,
        "An unread gRPC stream of 1,024 lanes": leave_grpc_unread,
    }


def build_detail_cases(service: ServiceClient, arguments: argparse.Namespace) -> Cases:
    query = {"question": "Why?", "method": "majority", "traces": 256, "max_tokens": arguments.tokens}
    query |= {"detail": True}
    actions = {
        "http": partial(service.download_response, query),
        "sse": partial(service.download_response, query | {"stream": True, "watch": True}),
        "grpc": partial(service.call_grpc, search_pb2.Query(**query).SerializeToString()),
    }
    name = f"detail on 256 traces of {arguments.tokens:,} tokens ({arguments.transport})"
    return {name: actions[arguments.transport]}


def main() -> None:
    scenarios = {"inputs": build_input_cases, "streams": build_stream_cases, "detail": build_detail_cases}
    parser = build_parser(__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=scenarios, default=list(scenarios))
    parser.add_argument("--model", default=DEFAULT_CPU_MODEL, help="The model whose tokenizer is used.")
    parser.add_argument("--tokens", type=int, default=30_000)
    parser.add_argument("--transport", choices=["http", "sse", "grpc"], default="http")
    parser.add_argument("--unread-seconds", type=float, default=40)
    parser.add_argument("--max-megabytes", type=float, default=4000, help="The cap on the service's memory.")
    parser.add_argument("--timeout-seconds", type=float, help="The cap on each case's time.")
    arguments = parser.parse_args()
    default_timeouts = {"inputs": 10, "streams": arguments.unread_seconds + 10, "detail": 300}
    for scenario in arguments.scenarios:
        timeout_seconds = arguments.timeout_seconds or default_timeouts[scenario]
        print(f"{scenario}: at most {arguments.max_megabytes:,g} MB, and {timeout_seconds:g} s for each case")
        # Each scenario gets a new service, since memory that an earlier scenario freed would hide growth.
        with start_simulated_service(arguments.model) as service:
            print(f"A small search alone: {min(service.time_small_search() for _ in range(5)):.2f} s")
            for name, action in scenarios[scenario](service, arguments).items():
                measure_case(service, name, action, arguments.max_megabytes, timeout_seconds)


if __name__ == "__main__":
    main()
