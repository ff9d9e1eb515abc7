"""Runs the library calls behind `run`, `eval` and `train-scorer`, and reads question files."""

import json

from thoughtbeam.evaluation.arms import parse_method_specs
from thoughtbeam.evaluation.bulk import answer_questions
from thoughtbeam.evaluation.columns import ColumnOptions
from thoughtbeam.evaluation.comparison import Comparison
from thoughtbeam.evaluation.journal import Journal
from thoughtbeam.evaluation.questions import Questions
from thoughtbeam.policies import METHODS
from thoughtbeam.schema.options import Options
from thoughtbeam.training import features
from thoughtbeam.training.job import ScorerJob


async def run_questions(
    service, path, questions, on_progress=lambda journal: None, accept_changes=False, **options
):
    options = Options(**{"method": "majority", "traces": 3, **options})
    with Journal(path, questions, options, accept_changes) as journal:
        await answer_questions(service, journal, on_progress)
        return sorted(journal, key=lambda line: line.position)


async def compare_methods(service, directory, questions, methods, trace_counts=(4,), **shared_options):
    arms = parse_method_specs(methods, trace_counts, {"seed": 0, **shared_options}, METHODS)
    with Comparison(directory, questions, arms) as comparison:
        await comparison.run(service, lambda key, journal: None)
    return json.loads((directory / "summary.json").read_text())


async def train_scorer(service, path, questions, kind="mlp", **options):
    with ScorerJob(path, questions, kind, {"traces": 4, **options}) as job:
        await job.collect_features(service, lambda journal: None)
        return job.train_scorer(lambda done, total: None).validations, list(
            features.read_examples(job.journal)
        )


def read_pairs(path, graded=True, limit=None, subset=None, split=None, **column_options):
    """Return the prompt and the expected answer of each question in `path`."""
    questions = Questions([str(path)], graded, limit, subset, split, ColumnOptions(**column_options))
    return [(*question.prompt.values(), question.expected) for question in questions]


def write_file(directory, name, content):
    """Write text, bytes, or a list of rows as JSON lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def format_choices(question, *choices):
    lines = [f"({letter}) {choice}" for letter, choice in zip("ABCDEFGHIJ", choices, strict=False)]
    return "\n".join([question, "", *lines, "", "Give the letter of the right choice."])
