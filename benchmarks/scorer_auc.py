"""Computes the within-question AUC of the scores in a `majority` run with `--detail`, as `train-scorer` does.

.venv/bin/python -m benchmarks.scorer_auc RESULTS.jsonl
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.arguments import build_parser
from benchmarks.result_files import read_results
from thoughtbeam.evaluation.expected_answers import grade_answer
from thoughtbeam.evaluation.journal import ResultRecord
from thoughtbeam.training.validation import ScoredTrace, validate_signals


def extract_scored_traces(result: ResultRecord) -> Iterator[ScoredTrace]:
    """Yield each completed trace of `result` that has a scored thought."""
    for trace in result.traces:
        thoughts = [thought for thought in trace.thoughts or () if thought.score is not None]
        if trace.status == "completed" and thoughts:
            thought_ends = np.cumsum([thought.tokens for thought in thoughts])
            thought_logprobs = np.split(np.array(trace.logprobs), thought_ends)[:-1]
            signals = {
                "scorer": np.array([thought.score for thought in thoughts]),
                "log-probability": np.array([logprobs.mean() for logprobs in thought_logprobs]),
            }
            is_correct = bool(grade_answer(trace.answer, result.expected))
            yield ScoredTrace(result.position, is_correct, trace.tokens, thought_ends, signals)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("results", type=Path)
    results = read_results([parser.parse_args().results])
    validation = validate_signals(trace for result in results for trace in extract_scored_traces(result))
    if validation is None:
        parser.error(
            "no question has both correct and incorrect traces with thoughts, which --detail records"
        )
    print(f"{validation.questions} questions with correct and incorrect traces")
    for signal, estimates in validation.auc.items():
        cells = (
            "{} {:.2f} ({:.2f} to {:.2f})".format(fraction, estimate.mean, *estimate.interval)
            for fraction, estimate in estimates.items()
        )
        print(f"{signal:16}", *cells, sep="  ")


if __name__ == "__main__":
    main()
