"""Compares the `confidence` of results with their accuracy.

.venv/bin/python -m benchmarks.calibration replay POOL...    # cross-validated as in benchmarks.auto
.venv/bin/python -m benchmarks.calibration live RESULTS...
"""

from argparse import Namespace

import numpy as np

from benchmarks.arguments import build_parser
from benchmarks.auto import add_replay_arguments, replay_models
from benchmarks.result_files import read_results
from thoughtbeam.training.calibration import compute_calibration_error


def format_error(predictions: list[np.ndarray], column: int = 0) -> str:
    """`predictions` has each question's rows, of confidences and then the label."""

    def compute_error(indices: np.ndarray) -> float:
        rows = np.concatenate([predictions[index] for index in indices])
        return compute_calibration_error(rows[:, column], rows[:, -1])

    count = len(predictions)
    errors = list(map(compute_error, np.random.default_rng(0).integers(count, size=(500, count))))
    return "{:.3f} ({:.3f} to {:.3f})".format(
        compute_error(np.arange(count)), *np.percentile(errors, [2.5, 97.5])
    )


def print_replay_errors(arguments: Namespace) -> None:
    replays, tasks = replay_models(arguments)
    predictions = list(map(np.concatenate, zip(*(replay.predictions for replay in replays), strict=True)))
    for task in ["all", *(sorted(set(tasks)) if len(set(tasks)) > 1 else ())]:
        selected = [rows for rows, name in zip(predictions, tasks, strict=True) if task in (name, "all")]
        print(f"{task}: {format_error(selected)} tuned, and {format_error(selected, 1)} untuned")
    errors = [compute_calibration_error(*np.concatenate(replay.predictions).T[::2]) for replay in replays]
    print(f"For one model: median {np.median(errors):.3f}, maximum {max(errors):.3f}")


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("source", choices=["replay", "live"])
    add_replay_arguments(parser)
    arguments = parser.parse_args()
    if arguments.source == "replay":
        return print_replay_errors(arguments)
    results = [result for result in read_results(arguments.files) if result.answer and not result.forced]
    print(format_error([np.array([[result.confidence, result.correct]]) for result in results]))


if __name__ == "__main__":
    main()
