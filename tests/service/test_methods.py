from concurrent.futures import ThreadPoolExecutor

import grpc

from benchmarks.invariants import check_result
from benchmarks.processes import THOUGHTBEAM, run_command
from thoughtbeam import Result
from thoughtbeam.policies import METHODS
from thoughtbeam.protos import search_pb2, search_pb2_grpc

MESSAGES = [{"role": "user", "content": "Repeat this sentence: The answer is 7."}]


def test_all_methods_run_concurrently(service):
    def solve_with_method(method):
        body = {
            "messages": MESSAGES,
            "method": method,
            "traces": 4,
            "max_tokens": 40,
            "temperature": 0.3,
            "seed": 1,
        }
        return Result.model_validate(service.http.post("/v1/solve", json=body).json())

    methods = [*METHODS, "first-to-three"]
    with ThreadPoolExecutor(len(methods)) as executor:
        results = list(executor.map(solve_with_method, methods))
    for result in results:
        check_result(result)
    assert [(result.method, result.answer) for result in results] == [(method, "7") for method in methods]
    assert all(engine["free_distillers"] == 8 for engine in service.http.get("/v1/status").json()["engines"])


def test_custom_policy_receives_its_option_through_every_interface(service):
    options = {"traces": 4, "max_tokens": 40, "temperature": 0.3, "seed": 1}
    command = [THOUGHTBEAM, "solve", "Why?", "--url", service.url, "--traces=4", "--max-tokens=2", "--json"]
    process = run_command(*command, "--method", "mine:quorum=3", **service.environment)
    result = Result.model_validate_json(process.stdout)
    assert (result.method, result.settings.quorum) == ("mine", 3)
    process = run_command(*command, "--method", "mine:quorum=0", **service.environment)
    assert process.returncode == 2 and "quorum: Input should be greater" in process.stderr

    with grpc.insecure_channel(service.grpc_address) as channel:
        message = search_pb2_grpc.SearchStub(channel).Solve(
            search_pb2.Query(messages=MESSAGES, method="mine:quorum=3", **options),
            metadata=[("authorization", f"Bearer {service.key}")],
        )
    assert (message.stop_reason, dict(message.settings.custom_options)) == ("quorum_of_3", {"quorum": "3"})

    for fields in (
        {"search": {**options, "method": "mine:quorum=3"}},
        {"search": {**options, "quorum": 3}, "model": f"{service.model}:mine"},
    ):
        search = service.http.post("/v1/chat/completions", json={"messages": MESSAGES, **fields}).json()[
            "search"
        ]
        assert (search["stop_reason"], search["settings"]["quorum"]) == ("quorum_of_3", 3)
