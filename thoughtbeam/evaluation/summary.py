"""Grades the results of a comparison, and computes each method's statistics."""

from collections import Counter
from collections.abc import Mapping
from math import comb
from typing import Literal, NamedTuple, get_args

import numpy as np

from thoughtbeam.evaluation.diversity import Diversity, DiversitySummary, summarize_diversity
from thoughtbeam.evaluation.expected_answers import grade_answer
from thoughtbeam.evaluation.intervals import (
    Estimate,
    Interval,
    compute_paired_differences,
    estimate_bounded_mean,
)
from thoughtbeam.evaluation.journal import ErrorRecord, Line
from thoughtbeam.evaluation.kv_reads import count_tree_reads
from thoughtbeam.policies import METHODS, Policy
from thoughtbeam.schema.base import StrictModel

Grade = Literal["right", "wrong", "truncated", "unparsed", "failed"]


class Outcome(NamedTuple):
    """One method's result on one question."""

    verdict: Grade
    answer: str | None
    seconds: float
    tokens: int = 0
    kv_reads: int = 0
    gpu_seconds: float | None = None
    is_forced: bool = False
    rounds: int = 0
    prunes: int = 0
    forks: int = 0
    evictions: int = 0
    max_trace_count: int = 0
    """The search's `traces` setting."""
    ended_trace_count: int = 0
    """The number of traces that completed or were truncated."""
    correct_trace_count: int = 0
    diversity: Diversity | None = None
    page: str | None = None
    """The path of the search's page, relative to the report."""


class Summary(StrictModel):
    """One method's statistics. Proportions are from 0 to 1, and means are per question."""

    version: Literal[1] = 1
    accuracy: float
    accuracy_interval: Interval
    against: dict[str, Estimate]
    pass_at: dict[int, float]
    tokens: float
    kv_reads: float | None = None
    gpu_seconds: float | None = None
    """These two are null in summaries written by release 0.1.0."""
    seconds: float
    questions: int
    right: int
    wrong: int
    truncated: int
    unparsed: int
    failed: int
    forced: int = 0
    """The number of questions whose answer was forced. They are also among the five counts above."""
    ungradable: int = 0
    """The number of rows that were skipped. They are not among `questions`."""
    rounds: float
    prunes: float
    forks: float
    evictions: float
    diversity: DiversitySummary | None = None
    """Null unless it was requested, and some question has two traces to compare."""


def grade_result(line: Line) -> Outcome:
    if isinstance(line, ErrorRecord):
        return Outcome("failed", None, line.elapsed)
    sampled_traces = [trace for trace in line.traces if not trace.forced_tokens]
    status_counts = Counter(trace.status for trace in sampled_traces)
    if line.correct_traces is None:
        is_correct = grade_answer(line.answer, line.expected)
    else:
        is_correct = line.text_trace in line.correct_traces
    grade: Grade = "right" if is_correct else "wrong"
    if grade == "wrong" and line.answer is None:
        is_judged = line.correct_traces is not None or any(trace.passed is False for trace in line.traces)
        grade = ("wrong" if is_judged else "unparsed") if status_counts["completed"] else "truncated"
    concurrency = METHODS.get(line.method, Policy)(line.settings).width
    return Outcome(
        grade,
        line.answer,
        seconds=line.elapsed,
        tokens=line.usage.generated_tokens,
        kv_reads=count_tree_reads(line.traces, line.usage.prompt_tokens, concurrency),
        gpu_seconds=line.usage.gpu_seconds,
        is_forced=line.forced,
        rounds=line.rounds,
        prunes=line.prunes,
        forks=line.forks,
        evictions=line.evictions,
        max_trace_count=line.settings.traces,
        ended_trace_count=status_counts["completed"] + status_counts["truncated"],
        correct_trace_count=sum(bool(line.grade_trace(trace)) for trace in sampled_traces),
    )


def compute_pass_at_k(k: int, trace_count: int, correct_count: int) -> float:
    """Return the probability that `k` of the traces, or all if there are fewer, include a correct one."""
    k = min(k, trace_count)
    return 1 - comb(trace_count - correct_count, k) / comb(trace_count, k)


def summarize_outcomes(outcomes: Mapping[str, list[Outcome]], ungradable_count: int) -> dict[str, Summary]:
    """Summarize each method's `outcomes`, which must all be in the same order of questions."""
    labels = {key: np.array([item.verdict == "right" for item in outcomes[key]], float) for key in outcomes}
    return {
        key: _summarize_method(
            outcomes[key], labels[key], compute_paired_differences(labels, key), ungradable_count
        )
        for key in outcomes
    }


def _summarize_method(
    outcomes: list[Outcome], labels: np.ndarray, against: dict[str, Estimate], ungradable_count: int
) -> Summary:
    grade_counts = Counter(outcome.verdict for outcome in outcomes)
    answered = [outcome for outcome in outcomes if outcome.verdict != "failed"] or outcomes
    gpu_seconds = [outcome.gpu_seconds for outcome in answered if outcome.gpu_seconds is not None]
    max_k = max(1, *(outcome.max_trace_count for outcome in outcomes))
    k_values = sorted({*(2**power for power in range(max_k.bit_length())), max_k})
    mean_fields = ("tokens", "kv_reads", "rounds", "prunes", "forks", "evictions")
    return Summary.model_validate(
        {
            "accuracy": labels.mean(),
            "accuracy_interval": estimate_bounded_mean(labels).interval,
            "against": against,
            "pass_at": {
                k: np.mean(
                    [
                        compute_pass_at_k(k, item.ended_trace_count, item.correct_trace_count)
                        for item in outcomes
                    ]
                )
                for k in k_values
            },
            "seconds": sum(outcome.seconds for outcome in outcomes) / len(answered),
            "gpu_seconds": np.mean(gpu_seconds) if len(gpu_seconds) == len(answered) else None,
            "forced": sum(outcome.is_forced for outcome in outcomes),
            "questions": len(outcomes),
            "ungradable": ungradable_count,
            "diversity": summarize_diversity([item.diversity for item in outcomes if item.diversity]),
            **{grade: grade_counts[grade] for grade in get_args(Grade)},
            **{name: np.mean([getattr(outcome, name) for outcome in answered]) for name in mean_fields},
        }
    )
