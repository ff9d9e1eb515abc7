"""The options that say how question files are read and graded."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from thoughtbeam.cli.display import escape_control_characters
from thoughtbeam.cli.options import add_options, select_provided_options
from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation import AnswerFormat
from thoughtbeam.schema.base import StrictModel
from thoughtbeam.settings import Settings
from thoughtbeam.verifiers.pool import (
    BUILTIN_VERIFIERS,
    CODE_GRADER,
    CODE_VERIFIER,
    Verifier,
    resolve_import_path,
)

if TYPE_CHECKING:
    from thoughtbeam.evaluation.grading import Verification
    from thoughtbeam.evaluation.questions import Questions

CommandName = Literal["run", "eval", "train-scorer"]


class _QuestionOptions(StrictModel):
    limit: int | None = Field(None, ge=1)
    """Read only this many rows."""
    subset: str | None = None
    """The subset of a data set, or the sheet of a workbook."""
    split: str | None = None
    """The split of a data set."""
    question_column: list[str] | None = None
    """The column of the question, or a path such as data.turns.0. Repeat it to join columns."""
    answer_column: str | None = None
    """The column of the answer, or a path such as extra_info.answer."""
    ignore_column: list[str] | None = None
    """A column to keep out of the prompt. It is copied to the results. May be repeated."""
    answer_format: AnswerFormat | None = None
    """How answers refer to choices. Without choices, 'text' takes each answer exactly as it is."""
    grader: str | None = None
    """A verifier that grades the traces after the search, on this machine, in place of expected answers."""
    grader_column: list[str] | None = None
    """A column that only the grader may see, such as hidden tests. May be repeated."""


add_question_options = add_options(_QuestionOptions, "Questions")


def load_questions(
    sources: list[str],
    values: dict[str, Any],
    settings: Settings,
    verifier_names: Iterable[str | None],
    command: CommandName,
) -> "Questions":
    """`verifier_names` has the option `verifier` of each search that `command` runs."""
    from thoughtbeam.evaluation.columns import ColumnOptions
    from thoughtbeam.evaluation.questions import Questions

    options = _QuestionOptions.parse(select_provided_options(_QuestionOptions, values))
    column_options = ColumnOptions(
        options.question_column or (),
        options.answer_column,
        options.ignore_column or (),
        options.answer_format,
    )
    verification = _plan_verification(options, settings, verifier_names, command)
    questions = Questions(
        sources, command != "run", options.limit, options.subset, options.split, column_options, verification
    )
    for warning in questions.warnings:
        print(f"Warning: {escape_control_characters(warning)}", file=sys.stderr)
    return questions


def _plan_verification(
    options: _QuestionOptions, settings: Settings, verifier_names: Iterable[str | None], command: CommandName
) -> "Verification | None":
    from thoughtbeam.evaluation.grading import Verification

    steering_paths = {
        resolve_import_path(settings.verifiers.get(name, name)) for name in verifier_names if name
    }
    grader_name = options.grader
    if command == "eval" and steering_paths & set(BUILTIN_VERIFIERS.values()):
        grader_name = grader_name or CODE_GRADER
    if not (steering_paths or grader_name):
        if options.grader_column:
            raise InvalidInput("--grader-column needs --grader")
        return None
    grader = None
    if grader_name:
        reference = settings.verifiers.get(grader_name, grader_name)
        if resolve_import_path(reference) in steering_paths:
            raise InvalidInput(
                f"'{grader_name}' would both steer the search and grade it, which inflates the accuracy: "
                f"steer with a verifier that sees only public tests, such as '{CODE_VERIFIER}'"
            )
        if ":" not in resolve_import_path(reference):
            names = ", ".join([*settings.verifiers, *BUILTIN_VERIFIERS])
            raise InvalidInput(f"unknown grader '{grader_name}': give 'module:function', or one of {names}")
        grader = Verifier(grader_name, reference, settings.verifier_timeout)
    return Verification(
        grader,
        options.grader_column or (),
        is_graded=command == "eval" or grader is not None,
        labels_traces=command == "train-scorer" and bool(steering_paths),
    )
