"""Runs the whole service through Ray on Qwen3-4B's shape, with random weights and default memory settings.

    .venv/bin/python -m benchmarks.full_size

It sends a request with no options but a deadline, since random weights never end a trace, and then 256
exploring traces that sample from the whole vocabulary. Without a GPU it uses a tiny model.
"""

import tempfile
from pathlib import Path

import torch

import thoughtbeam
from benchmarks.arguments import build_parser
from benchmarks.dummy_model import QWEN3_4B_CONFIG, TINY_CONFIG, build_random_scorer, write_dummy_model
from benchmarks.forks import list_fork_prefixes
from thoughtbeam.schema.results import Result

QUESTION = "What is 17 * 6?"
EXPLORING_OPTIONS = {"method": "esamp", "traces": 256, "top_k": 0, "top_p": 0.95, "temperature": 1}


def print_result(name: str, result: Result) -> None:
    prefixes = list_fork_prefixes(result)
    inherited_tokens = sum(prefix.inherited_tokens for prefix in prefixes)
    hit_rate = sum(prefix.cached_tokens for prefix in prefixes) / max(1, inherited_tokens)
    token_count = result.usage.generated_tokens
    print(
        f"{name}: {result.method}, {result.settings.traces} traces, {token_count:,} tokens in "
        f"{result.seconds:.1f} s ({token_count / result.seconds:,.0f} a second), {result.rounds} rounds, "
        f"{result.forks} forks ({hit_rate:.1%} of their prefixes cached), {result.evictions} evictions, "
        f"{sum(trace.pauses for trace in result.traces)} pauses, stop reason {result.stop_reason}",
        flush=True,
    )


def main() -> None:
    from safetensors.torch import save_file

    has_gpu = torch.cuda.is_available()
    parser = build_parser(__doc__)
    parser.add_argument("--typical-length", type=int, default=12_000 if has_gpu else 100)
    parser.add_argument("--deadline", type=float, default=100 if has_gpu else 5)
    arguments = parser.parse_args()
    config = QWEN3_4B_CONFIG if has_gpu else TINY_CONFIG
    with tempfile.TemporaryDirectory() as directory:
        write_dummy_model(Path(directory), config)
        scorer_path = Path(directory, "scorer", "step.safetensors")
        scorer_path.parent.mkdir()
        metadata = {"typical_length": str(arguments.typical_length)}
        save_file(build_random_scorer(config["hidden_size"], (512,)).state_dict(), scorer_path, metadata)
        with thoughtbeam.start(directory, scorer=scorer_path, vllm={"load_format": "dummy"}) as client:
            (engine,) = client.status().engines
            print(
                f"{engine.device}: {engine.attention} attention, {engine.kv_tokens:,} KV tokens", flush=True
            )
            default_result = client.solve(QUESTION, deadline=arguments.deadline)
            print_result("Default search", default_result)
            exploring_result = client.solve(QUESTION, max_tokens=256 if has_gpu else 8, **EXPLORING_OPTIONS)
            print_result("Wide exploration", exploring_result)
    assert engine.attention == "shared-prefix", engine.attention_reason
    assert default_result.forks, "the default search reached its deadline before its first fork"
    assert default_result.usage.complete and exploring_result.usage.complete, "an engine was lost"


if __name__ == "__main__":
    main()
