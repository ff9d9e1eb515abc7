"""Tunes `auto` to each model on half of its questions, replays the other half, and then swaps the halves.

    .venv/bin/python -m benchmarks.auto POOL... [--cost 9] [--traces N] [--draws 24] [--cache DIRECTORY]

A question's model is the part of its id before a slash, or else its file's name up to the last hyphen. The
intervals resample questions, each with all of its models. With --cache, the same command resumes.
"""

import pickle
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.ablations import ABLATION_POLICIES, REPLAYED_ABLATIONS
from benchmarks.arguments import build_parser
from thoughtbeam.evaluation.intervals import bootstrap_interval
from thoughtbeam.evaluation.kv_reads import estimate_cost
from thoughtbeam.evaluation.pools import Pool, read_pools
from thoughtbeam.evaluation.replay import replay_arms
from thoughtbeam.evaluation.tables import read_json_lines
from thoughtbeam.policies import METHODS
from thoughtbeam.schema.options import Options
from thoughtbeam.training.calibration import predict_confidences
from thoughtbeam.training.tuning import fit_tuning

MAJORITY_SIZES = 64, 32, 24, 16, 12, 8
SHORT_MK_SIZES = (16, 3), (16, 5), (16, 8), (32, 9)


class ModelReplay(NamedTuple):
    figures: dict[str, np.ndarray]
    """For each arm, a row for each question: the accuracy, KV reads, tokens and latency."""
    predictions: list[np.ndarray]
    """For each question, the rows of `predict_confidences`."""
    tuned_options: list[dict]


def read_models(paths: list[Path]) -> dict[str, list[tuple[str, Pool]]]:
    """Return each model's questions, each with its task: the last part of its file's name."""
    models = defaultdict(list)
    for path in paths:
        pools = list(read_pools(path))
        ids = (
            [str(row.cells.get("id")) for row in read_json_lines(path)]
            if path.suffix == ".jsonl"
            else [""] * len(pools)
        )
        for question_id, pool in zip(ids, pools, strict=True):
            model, _, task = path.stem.rpartition("-")
            models[question_id.rpartition("/")[0] or model].append((task, pool))
    return models


def build_arms(tuned_options: dict) -> dict[str, Options]:
    """Return the baselines, `auto`, and those of its ablations that the pools can exercise."""
    trace_count = tuned_options["traces"]
    tuned = {**tuned_options, "method": "auto"}
    arms = {f"majority of {size}": {"method": "majority", "traces": size} for size in MAJORITY_SIZES}
    arms |= {
        f"short-{voters}@{size}": {"method": "short-mk", "traces": size, "voters": voters}
        for size, voters in SHORT_MK_SIZES
    }
    arms |= {"auto, untuned": {"method": "auto", "traces": trace_count}, "auto, tuned": tuned}
    arms |= {f"auto, tuned, {effort}": tuned | {"effort": effort} for effort in ("low", "high")}
    arms |= {name: tuned | options for name, options in REPLAYED_ABLATIONS.items()}
    if tuned_options["reference_score"] is None:
        del arms["NoScoreWeight"], arms["NoPruning"]
    return {key: Options.parse(options) for key, options in arms.items() if options["traces"] <= trace_count}


def replay_model(pools: list[Pool], cost: float, draw_count: int) -> ModelReplay:
    replay = ModelReplay(defaultdict(lambda: np.zeros((len(pools), 4))), [np.empty(0)] * len(pools), [])
    for fold in range(2):
        tuning, held_out = fit_tuning(pools[1 - fold :: 2], cost), pools[fold::2]
        arms = build_arms(tuning.options)
        for key, arm in replay_arms(
            held_out, arms, METHODS | ABLATION_POLICIES, draw_count, 1, lambda *_: None
        ).items():
            replay.figures[key][fold::2] = np.array([arm.accuracy, arm.kv_reads, arm.tokens, arm.latency]).T
        replay.predictions[fold::2] = [
            predict_confidences([pool], tuning.options, tuning.calibration, draw_count // 2)
            for pool in held_out
        ]
        replay.tuned_options.append(tuning.options)
    return replay._replace(figures=dict(replay.figures))


def format_ratio(values: np.ndarray, baseline: np.ndarray) -> str:
    """Format the ratio of the two sums, with a bootstrap interval that resamples questions in pairs."""
    indices = np.random.default_rng(0).integers(len(values), size=(2000, len(values)))
    low, high = np.percentile(values[indices].sum(1) / baseline[indices].sum(1), [2.5, 97.5])
    return f"{values.sum() / baseline.sum():.1%} ({low:.1%} to {high:.1%})"


def interpolate_auto(figures: dict[str, np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Return the figures of tuned `auto` at the cost of `rows`, or else at the nearest effort."""
    efforts = np.array([figures[f"auto, tuned{suffix}"] for suffix in (", low", "", ", high")])
    log_costs = np.log([estimate_cost(*arm[:, 1:3].sum(0)) for arm in (*efforts, rows)])
    weights = [np.interp(log_costs[-1], log_costs[:-1], unit) for unit in np.eye(len(efforts))]
    return np.tensordot(weights, efforts, 1)


def print_figures(figures: dict[str, np.ndarray]) -> None:
    (baseline_key, baseline), *others = figures.items()
    print(f"{len(baseline)} questions. The {baseline_key} is correct on {baseline[:, 0].mean():.1%}.\n")
    print("| Method | Accuracy, in points | KV reads | Tokens | Latency | Against auto of equal cost |")
    for key, rows in others:
        differences = [
            "{:+.1f} ({:+.1f} to {:+.1f})".format(points.mean(), *bootstrap_interval(points))
            for points in (
                100 * (rows - reference)[:, 0] for reference in (baseline, interpolate_auto(figures, rows))
            )
        ]
        ratios = [f"{rows[:, column].sum() / baseline[:, column].sum():.1%}" for column in (2, 3)]
        cells = [key, differences[0], format_ratio(rows[:, 1], baseline[:, 1]), *ratios, differences[1]]
        print(f"| {' | '.join(cells)} |")


def add_replay_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--cost", type=float, default=9)
    parser.add_argument("--traces", type=int, help="Use only this many of each question's traces.")
    parser.add_argument("--draws", type=int, default=24)
    parser.add_argument("--cache", type=Path, help="A directory for the replays of one set of arguments.")


def replay_models(arguments: Namespace) -> tuple[list[ModelReplay], list[str]]:
    """Return each model's replay, and the task of each question."""
    replays, models = [], read_models(arguments.files)
    for model, questions in models.items():
        path = arguments.cache and arguments.cache / f"{model}-{len(questions)}.pickle"
        if path and path.exists():
            replays.append(ModelReplay(*pickle.loads(path.read_bytes())))
            continue
        pools = [pool._replace(traces=pool.traces[: arguments.traces]) for _, pool in questions]
        replays.append(replay_model(pools, arguments.cost, arguments.draws))
        print(model, *replays[-1].tuned_options, sep="\n  ", flush=True)
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(tuple(replays[-1])))
    return replays, [task for task, _ in next(iter(models.values()))]


def main() -> None:
    add_replay_arguments(parser := build_parser(__doc__))
    replays, _ = replay_models(parser.parse_args())
    print_figures(
        {key: np.mean([replay.figures[key] for replay in replays], 0) for key in replays[0].figures}
    )


if __name__ == "__main__":
    main()
