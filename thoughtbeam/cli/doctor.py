"""The `doctor` command."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from thoughtbeam.cli.display import escape_control_characters
from thoughtbeam.cli.options import add_options, select_provided_options
from thoughtbeam.cli.service import OMITTED_UNLESS_SERVING, Config
from thoughtbeam.settings import Settings, load_settings


@add_options(
    Settings, "Service", omit=(*OMITTED_UNLESS_SERVING, "engines", "stall_seconds", "embedder", "attention")
)
def doctor(
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON, for a bug report.")] = False,
    config: Config = None,
    **values: Any,
) -> None:
    """Check this machine and the model. On a GPU, also check and time the kernels against vLLM's."""
    from thoughtbeam.doctor.diagnosis import build_report, run_checks

    checks, output = [], sys.stdout
    with redirect_stdout(sys.stderr):  # vLLM logs to standard output.
        for check in run_checks(load_settings(config, **select_provided_options(Settings, values))):
            checks.append(check)
            if not json:
                line = f"{check.status:8} {check.name}: {escape_control_characters(check.format_message())}"
                print(line, file=output, flush=True)
    if json:
        print(build_report(checks).model_dump_json(indent=2))
    raise typer.Exit(int(any(check.status == "failed" for check in checks)))
