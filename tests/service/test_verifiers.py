"""Verifiers and forced answers on a real model, through gRPC and the command line."""

import json

import grpc

from benchmarks.processes import THOUGHTBEAM, run_command
from thoughtbeam.protos import search_pb2 as pb
from thoughtbeam.protos.search_pb2_grpc import SearchStub

TASK = {
    "task_id": "add",
    "prompt": 'def add(a, b):\n    """Return a + b."""\n',
    "entry_point": "add",
    "test": "def check(candidate):\n    assert candidate(2, 3) == 5\n",
}


def solve_over_grpc(service, **fields):
    with grpc.insecure_channel(service.grpc_address) as channel:
        metadata = [("authorization", f"Bearer {service.key}")]
        return SearchStub(channel).Solve(pb.Query(temperature=0, **fields), metadata=metadata)


def test_code_task_runs_from_eval_to_export(service, tmp_path):
    (questions := tmp_path / "tasks.jsonl").write_text(json.dumps(TASK))
    options = [
        "--method=single",
        "--verifier=code",
        "--temperature=0",
        "--max-tokens=200",
        "--url",
        service.url,
    ]
    completed = run_command(THOUGHTBEAM, "eval", questions, "-o", tmp_path, *options, **service.environment)
    assert completed.returncode == 0, completed.stderr
    summary = json.loads((tmp_path / "summary.json").read_text())["single"]
    assert summary["accuracy"] == 1 and summary["gpu_seconds"] > 0
    run_command(THOUGHTBEAM, "export", tmp_path / "single.jsonl", "-o", output := tmp_path / "train.jsonl")
    assert json.loads(output.read_text())["answer"].startswith("def add(a, b):")


def test_verifier_gets_its_row_over_grpc(service):
    result = solve_over_grpc(
        service,
        prompt="1, 2, 3",
        stop=[","],
        max_tokens=8,
        verifier="code",
        row=json.dumps(TASK | {"entry_point": "sub"}),
    )
    (trace,) = result.traces
    assert trace.HasField("passed") and not trace.passed and "NameError" in trace.verifier_error


def test_answer_is_forced_at_the_token_limit(service):
    question = "List the first forty prime numbers, one on each line. How many of them are even?"
    result = solve_over_grpc(service, question=question, max_tokens=100)
    assert [trace.status for trace in result.traces] == ["truncated", "completed"]
    assert result.forced and f"The final answer is $\\boxed{{{result.answer}}}" in result.text
    assert result.traces[1].cached_tokens > result.usage.prompt_tokens
