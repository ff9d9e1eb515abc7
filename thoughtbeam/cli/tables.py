"""Formats statistics as plain-text tables."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table

from thoughtbeam.cli.display import escape_control_characters

if TYPE_CHECKING:
    from thoughtbeam.evaluation.intervals import Estimate
    from thoughtbeam.evaluation.replay import ReplaySummary
    from thoughtbeam.evaluation.summary import Summary
    from thoughtbeam.training.job import TrainingReport
    from thoughtbeam.training.tuning import TuningReport
    from thoughtbeam.training.validation import Validation

_INCORRECT_GRADES = ("wrong", "truncated", "unparsed", "failed")
_MIN_VALIDATION_QUESTIONS = 5
_MAX_TABLE_WIDTH = 10_000  # At the terminal's width, rich would truncate the numbers.


def format_comparison_table(summaries: "Mapping[str, Summary]") -> str:
    rows = [
        [
            *row,
            *map(_format_seconds, (summary.gpu_seconds, summary.seconds)),
            *(str(getattr(summary, grade)) for grade in _INCORRECT_GRADES),
        ]
        for row, summary in zip(_build_accuracy_rows(summaries), summaries.values(), strict=True)
    ]
    headings = [
        *_build_accuracy_headings(summaries),
        "GPU seconds",
        "Seconds",
        *map(str.capitalize, _INCORRECT_GRADES),
    ]
    skipped_count = next(iter(summaries.values())).ungradable
    note = f"\nRows skipped as ungradable: {skipped_count:,}. manifest.json names them." * bool(skipped_count)
    if forced_counts := [
        f"{summary.forced:,} of {key}" for key, summary in summaries.items() if summary.forced
    ]:
        note += f"\nAnswers that were forced at a limit: {', '.join(forced_counts)}."
    return _format_table(headings, rows) + note + _format_diversity_table(summaries)


def format_replay_table(summaries: "Mapping[str, ReplaySummary]") -> str:
    rows = [
        [*row, f"{summary.latency:,.0f}"]
        for row, summary in zip(_build_accuracy_rows(summaries), summaries.values(), strict=True)
    ]
    notes = [f"{key}: {summary.note}" for key, summary in summaries.items() if summary.note]
    return "\n".join([_format_table([*_build_accuracy_headings(summaries), "Latency"], rows), *notes])


def format_tuning_report(report: "TuningReport") -> str:
    validation = report.tuning.validation
    assert validation is not None
    conclusion = "With this tuning, auto is" if report.tuning.beats_majority else "So auto will not be"
    return (
        f"On {validation.questions:,} questions, each held out from the fit:\n"
        f"{format_replay_table(report.summaries)}\n\n"
        f"auto costs {validation.cost:.1f} traces, and is correct on {validation.accuracy:.1%}. "
        f"A majority of that cost is correct on {validation.majority_accuracy:.1%}. "
        f"{conclusion} the default method.\n"
        f"The calibration error of confidence is {validation.calibration_error:.3f}, "
        f"and {validation.uncalibrated_error:.3f} without the tuning."
    )


def format_training_report(report: "TrainingReport") -> str:
    from thoughtbeam.training.tuning import MIN_QUESTIONS, MIN_TRACES

    tuning_text = (
        format_tuning_report(report.tuning)
        if report.tuning
        else f"auto is not tuned. That needs {MIN_QUESTIONS} held-out questions with expected answers, "
        f"{MIN_TRACES} traces of each, and no verifier."
    )
    return f"{format_validation_tables(report.validations)}\n\n{tuning_text}"


def format_validation_tables(validations: "Mapping[str, Validation | None]") -> str:
    sections = []
    for source, validation in validations.items():
        if validation is None or validation.questions < _MIN_VALIDATION_QUESTIONS:
            sections.append(f"{source}: too few held-out questions have both right and wrong traces.")
            continue
        title = f"{source}: AUC within each of {validation.questions:,} held-out questions"
        rows = [[signal, *map(_format_estimate, aucs.values())] for signal, aucs in validation.auc.items()]
        sections.append(f"{title}\n{_format_table(['Share of a trace', *validation.auc['scorer']], rows)}")
    return escape_control_characters("\n\n".join(sections))


def _format_diversity_table(summaries: "Mapping[str, Summary]") -> str:
    rows = [
        [key, _format_estimate(diversity.similarity, 3), _format_estimate(diversity.vendi)]
        for key, summary in summaries.items()
        if (diversity := summary.diversity)
    ]
    return "\n\n" + _format_table(["Method", "Pairwise similarity", "Vendi score"], rows) if rows else ""


def _build_accuracy_headings(summaries: "Mapping[str, Summary | ReplaySummary]") -> list[str]:
    return ["Method", "Accuracy (%)", f"Against {next(iter(summaries))}", "Tokens", "KV reads"]


def _build_accuracy_rows(summaries: "Mapping[str, Summary | ReplaySummary]") -> list[list[str]]:
    rows = []
    for key, summary in summaries.items():
        difference = summary.against.get(next(iter(summaries)))
        difference_text = _format_percent(difference.mean, difference.interval, "+") if difference else ""
        accuracy = _format_percent(summary.accuracy, summary.accuracy_interval)
        rows.append([key, accuracy, difference_text, f"{summary.tokens:,.0f}", f"{summary.kv_reads:,.0f}"])
    return rows


def _format_seconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:,.2f}"


def _format_percent(mean: float, interval: tuple[float, float], sign: str = "") -> str:
    return "{} ({} to {})".format(*(f"{100 * value:{sign}.1f}" for value in (mean, *interval)))


def _format_estimate(estimate: "Estimate", digits: int = 2) -> str:
    return "{} ({} to {})".format(*(f"{value:.{digits}f}" for value in (estimate.mean, *estimate.interval)))


def _format_table(headings: list[str], rows: list[list[str]]) -> str:
    columns = [Column(headings[0]), *(Column(heading, justify="right") for heading in headings[1:])]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(width=_MAX_TABLE_WIDTH, color_system=None, markup=False, emoji=False)
    with console.capture() as capture:
        console.print(table)
    return capture.get().removesuffix("\n")
