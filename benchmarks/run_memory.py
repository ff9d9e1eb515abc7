"""Samples the memory of a long `run`, against a simulated engine that uses the real protocol.

    .venv/bin/python -m benchmarks.run_memory --questions 100000

The run, the coordinator and the engine share one process, so a leak in any of them is measured.
"""

import asyncio
import json
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.arguments import SMALL_MODEL, build_parser
from benchmarks.simulation.cluster import start_cluster
from thoughtbeam.evaluation.bulk import answer_questions
from thoughtbeam.evaluation.journal import Journal
from thoughtbeam.evaluation.questions import Questions
from thoughtbeam.evaluation.word_problems import generate_word_problem
from thoughtbeam.models import download
from thoughtbeam.schema.options import Options


async def measure_memory(directory: Path, question_count: int) -> None:
    tokenizer_directory = download.fetch_model_files(SMALL_MODEL, None).directory
    questions_path = directory / "questions.jsonl"
    with questions_path.open("w") as file:
        for index in range(question_count):
            question, answer = generate_word_problem(0, index)
            print(json.dumps({"question": question, "answer": answer}), file=file)
    start_time = time.monotonic()
    next_sample_count = sample_interval = max(1, question_count // 10)

    def print_memory(journal: Journal) -> None:
        nonlocal next_sample_count
        if journal.answered >= next_sample_count:
            megabytes, seconds = psutil.Process().memory_info().rss / 1e6, time.monotonic() - start_time
            print(f"{journal.answered:7,} answered  {megabytes:5.0f} MB  {seconds:5.0f} s", flush=True)
            next_sample_count += sample_interval

    async with start_cluster(tokenizer_directory, {"seconds": 0, "kv_tokens": 1 << 16}) as cluster:
        questions, options = Questions([str(questions_path)]), Options(method="single", max_tokens=4)
        with Journal(directory / "results.jsonl", questions, options) as journal:
            await answer_questions(cluster, journal, print_memory)
            assert sum(1 for _ in journal) == journal.answered == question_count


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--questions", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(measure_memory(Path(directory), parser.parse_args().questions))


if __name__ == "__main__":
    main()
