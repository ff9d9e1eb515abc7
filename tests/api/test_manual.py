"""Runs the programs of the manual and of `examples/` against simulated engines.

A command that needs a real model is only parsed and validated. `release_0_1/` holds the code blocks and
the examples of release 0.1.0, which must keep working.
"""

import asyncio
import importlib.util
import itertools
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import typer
import yaml

import thoughtbeam
from benchmarks.invariants import check_result
from benchmarks.simulation.cluster import make_query
from thoughtbeam.cli import main
from thoughtbeam.policies.registry import METHODS, load_methods, validate_method_options
from thoughtbeam.schema.options import Options
from thoughtbeam.settings import Settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASE_PAGES = sorted((ROOT / "tests/api/release_0_1").glob("*.md"))
EXAMPLE_PACKAGES = ["examples", "tests.api.release_0_1"]
COMMAND = typer.main.get_command(main.app)
# Commands with these arguments load a model or its configuration, so they are only parsed. So are
# export and tune, which need the correct answers of a real model.
MODEL_LOADING_ARGUMENTS = {
    "serve",
    "doctor",
    "train-scorer",
    "export",
    "tune",
    "--model",
    "--engines",
    "--config",
}


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def find_commands(page):
    lines = "".join(find_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [
        shlex.split(line.removeprefix(".venv/bin/"), comments=True) for line in lines if line[:1].strip("#")
    ]


def parse_command(arguments):
    COMMAND.commands[arguments[0]].make_context(arguments[0], arguments[1:])
    for flag, value in itertools.pairwise(arguments):
        if flag == "--method":
            validate_method_options(METHODS, Options.parse({"method": value}))


def test_help_examples_of_every_command_parse():
    for name, command in COMMAND.commands.items():
        examples = re.findall(rf"Example: thoughtbeam ({name}.*)", command.epilog)
        assert examples
        for example in examples:
            parse_command(shlex.split(example))


@pytest.mark.anyio
@pytest.mark.parametrize("page", PAGES + RELEASE_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
async def test_code_blocks_run(page, start_http_service, tmp_path, monkeypatch, sqlite_url):
    service = await start_http_service({"length": 40, "seconds": 0}, database_url=sqlite_url)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("THOUGHTBEAM_API_KEY", raising=False)
    if page in RELEASE_PAGES:  # The SDK example of that release requires the variable.
        monkeypatch.setenv("THOUGHTBEAM_API_KEY", "-")
    monkeypatch.setattr(
        thoughtbeam, "start", lambda **settings: Settings(**settings) and thoughtbeam.connect(service.url)
    )

    def localize_example(text):
        return text.replace("http://127.0.0.1:8000", service.url).replace(
            "Qwen/Qwen3-4B-Thinking-2507", "tiny"
        )

    def run_examples():
        for program, *arguments in find_commands(page):
            if program == "curl":
                subprocess.run(
                    [program, "--fail", *map(localize_example, arguments)], check=True, capture_output=True
                )
            elif program == "python":
                assert importlib.util.find_spec(arguments[1]), arguments
            elif program == "thoughtbeam" and MODEL_LOADING_ARGUMENTS & {*arguments}:
                parse_command(arguments)
            elif program == "thoughtbeam":
                extra_arguments = {"solve": [], "run": ["--limit=2"], "eval": ["--limit=2"]}.get(arguments[0])
                COMMAND.main(
                    arguments + ([] if extra_arguments is None else [*extra_arguments, "--url", service.url]),
                    standalone_mode=False,
                )
        for code in find_code_blocks(page, "python"):
            exec(localize_example(code), {})

    await asyncio.to_thread(run_examples)
    for text in find_code_blocks(page, "yaml"):
        load_methods(Settings.parse(yaml.safe_load(text)).policies)


@pytest.mark.anyio
@pytest.mark.parametrize("package", EXAMPLE_PACKAGES)
async def test_first_to_three_stops_at_three_equal_answers(package, start_http_service):
    service = await start_http_service(policies={"first-to-three": f"{package}.first_to_three:FirstToThree"})
    result = await service.search(make_query(method="first-to-three", traces=16))
    assert result.stop_reason == "three_agree" and result.votes[0].count >= 3
    assert "stopped" in {trace.status for trace in result.traces}


@pytest.mark.anyio
@pytest.mark.parametrize("package", EXAMPLE_PACKAGES)
async def test_tutor_grades_attempts(package, start_http_service, monkeypatch):
    """`tests/cluster/test_serve.py` also deploys the example on Ray."""
    service = await start_http_service({"length": 40, "seconds": 0, "ending": r"\boxed{7}"})
    monkeypatch.setattr(thoughtbeam, "connect", partial(thoughtbeam.connect, service.url))
    tutor = importlib.import_module(f"{package}.tutor").Tutor.func_or_class()
    assert [await tutor.check("Why?", attempt) for attempt in ("7.0", "8")] == [True, False]


@pytest.mark.anyio
async def test_replace_worst_prunes_and_forks_according_to_its_margin(start_http_service):
    service = await start_http_service(policies={"replace-worst": "examples.replace_worst:ReplaceWorst"})

    result = await service.search(make_query(method="replace-worst", traces=8, interval=8))
    check_result(result)
    assert result.settings.get_method_option("margin") == 0.1 and result.answer
    assert result.prunes > 0 and result.forks > 0
    for decision in result.decisions:
        (child_id,), (pruned_id,) = decision.forked, decision.pruned
        assert decision.ranked.index(result.traces[child_id].parent) < decision.ranked.index(pruned_id)

    result = await service.search(make_query(method="replace-worst:margin=5", traces=8, interval=8))
    assert result.rounds > 0 and (result.prunes, result.forks) == (0, 0)

    with pytest.raises(thoughtbeam.InvalidInput, match="margin: Input should be greater than 0"):
        await service.search(make_query(method="replace-worst:margin=0"))
    await service.wait_until_idle()


def test_package_help_and_http_client_import_no_large_library():
    program = """
import sys, thoughtbeam, thoughtbeam.cli.main
thoughtbeam.connect("http://127.0.0.1:1")
thoughtbeam.cli.main.app(["solve", "--help"], standalone_mode=False)
assert not {"vllm", "torch", "ray", "numpy", "transformers", "sympy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
