import pytest
import typer
from typer.testing import CliRunner

from tests.support.evaluation import write_file
from thoughtbeam.cli import evaluation
from thoughtbeam.cli.options import StrictCommand
from thoughtbeam.errors import InvalidInput


@pytest.fixture
def invoke_eval(tmp_path, monkeypatch):
    """The output is an existing file, so the command stops after it has read the questions."""
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path, "q.jsonl", [{"intro": "Look.", "item": {"text": "Why?", "gold": 1}, "hint": "Up."}])
    app = typer.Typer()
    app.command(cls=StrictCommand)(evaluation.eval)
    return lambda options: CliRunner().invoke(app, f"q.jsonl --method gambit -o q.jsonl {options}")


@pytest.mark.parametrize("options", ["--warmup 2 --warmup=4", "--output other", "--limit 1 --limit 2"])
def test_a_repeated_single_value_option_is_refused(invoke_eval, options):
    result = invoke_eval(options)
    assert result.exit_code == 2 and f"{options.split()[0]} takes one value" in result.stderr


def test_list_options_and_flags_may_repeat_and_column_options_reach_the_reader(invoke_eval):
    result = invoke_eval(
        "--method majority --traces 2 --traces 4 --detail --detail --question-column intro "
        "--question-column item.text --answer-column item.gold --ignore-column hint --answer-format text"
    )
    assert result.stderr.startswith("Warning: q.jsonl: these columns") and result.stderr.endswith(": hint\n")
    assert isinstance(result.exception, InvalidInput) and "is not a directory" in str(result.exception)
