"""The entry point of the `thoughtbeam` command, and its `solve`, `serve` and `view` subcommands."""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from thoughtbeam.cli import evaluation, searches
from thoughtbeam.cli.display import ProgressDisplay, escape_control_characters, format_result
from thoughtbeam.cli.doctor import doctor
from thoughtbeam.cli.options import SearchFlags, StrictCommand, add_options, select_provided_options
from thoughtbeam.cli.service import (
    DEFAULT_URL,
    FILE_ONLY,
    OMITTED_UNLESS_SERVING,
    Config,
    Url,
    connect_to_url,
    open_client,
    resolve_settings,
    start_service,
)
from thoughtbeam.errors import InvalidInput, ThoughtbeamError
from thoughtbeam.schema.options import Query
from thoughtbeam.settings import Settings, load_settings

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

app = typer.Typer(
    help="Thought-level beam search for reasoning models.",
    epilog='Example: thoughtbeam solve "What is 17 * 6?"\n\n'
    "Exit codes: 2 for bad input, 1 for any other failure, 130 after Ctrl-C.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@add_options(Settings, "Service", omit=OMITTED_UNLESS_SERVING)
@add_options(SearchFlags, "Search")
def solve(
    question: Annotated[str, typer.Argument(help="The question, or - to read it from standard input.")],
    json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")] = False,
    background: Annotated[
        bool,
        typer.Option("--background", help=f"Submit it to --url, or else {DEFAULT_URL}, and print its id."),
    ] = False,
    row: Annotated[
        str | None, typer.Option(help="The question's row for --verifier, as a JSON object.")
    ] = None,
    url: Url = None,
    config: Config = None,
    **values: Any,
) -> None:
    """Answer one question."""
    query = Query.parse(
        {
            "question": sys.stdin.read() if question == "-" else question,
            "row": row,
            **select_provided_options(SearchFlags, values),
        }
    )
    if background:
        resolve_settings(url := url or DEFAULT_URL, config, values)
        record = connect_to_url(url).submit(**query.model_dump())
        return print(record.model_dump_json() if json else record.id)
    settings = resolve_settings(url, config, values)
    with ProgressDisplay() as display, open_client(url, settings, [query], display) as service:
        result = display.wait_for_result(service.stream(**query.model_dump()))
    print(result.model_dump_json() if json else format_result(result))


@add_options(Settings, "Service", omit=FILE_ONLY)
def serve(config: Config = None, **values: Any) -> None:
    """Run the service until it is interrupted. After SIGTERM, it first lets foreground searches finish."""
    from thoughtbeam.cluster.private_ray import check_ray_processes

    settings = load_settings(config, **select_provided_options(Settings, values))
    with ProgressDisplay() as display:
        client = start_service(settings, display, is_serving=True)
    with client, suppress(KeyboardInterrupt):
        termination_signals: list[int] = []
        signal.signal(signal.SIGTERM, lambda signal_number, _: termination_signals.append(signal_number))
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        grpc_suffix = f", and gRPC at {host}:{settings.grpc_port}" if settings.grpc_port else ""
        print(f"Serving {client.model} at http://{host}:{settings.port}" + grpc_suffix, flush=True)
        while not termination_signals:
            time.sleep(0.2)
            check_ray_processes()
        signal.signal(signal.SIGTERM, _raise_interrupt)
        client.drain(settings.drain_seconds)


def view(
    result: Annotated[Path, typer.Argument(help="The output of `solve --json`, or of `run`.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")],
    question_id: Annotated[
        str | None, typer.Option("--id", help="The id of the question, if the file has several results.")
    ] = None,
) -> None:
    """Render a saved search as a self-contained HTML page."""
    from thoughtbeam.evaluation.saved import read_result, write_search_page

    saved_result = read_result(result, question_id)
    if output.suffix.lower() not in (".html", ".htm"):  # A mistyped -o must not overwrite the results.
        raise InvalidInput(f"--output must end in .html, but is {output}")
    write_search_page(output, saved_result)
    print(f"The page is {output}")


_EXAMPLES: dict[Callable[..., None], list[str]] = {
    solve: ['solve "What is 17 * 6?"', 'solve "What is 17 * 6?" --effort high --deadline 60 --json'],
    serve: ["serve", "serve --config settings.yaml --port 8080 --grpc-port 9000"],
    doctor: ["doctor", "doctor --model MODEL --json"],
    evaluation.run: ["run questions.csv -o answers.jsonl --method majority --detail"],
    evaluation.eval: ["eval questions.csv -o comparison --method auto --method gambit"],
    evaluation.replay: ["replay answers.jsonl --method majority --method auto"],
    evaluation.tune: ["tune answers.jsonl -o tuning.json"],
    evaluation.pool: ["pool answers.jsonl -o pool.parquet"],
    evaluation.export: [
        "export answers.jsonl -o train.jsonl",
        "export answers.jsonl -o train.parquet --token-ids",
    ],
    evaluation.train_scorer: ["train-scorer questions.csv -o mine.safetensors --model MODEL"],
    view: ["view result.json -o search.html", "view answers.jsonl --id 3 -o search.html"],
}
for command, examples in _EXAMPLES.items():
    app.command(
        cls=StrictCommand, epilog="\n\n".join(f"Example: thoughtbeam {example}" for example in examples)
    )(command)
app.add_typer(searches.app, name="searches")


def _raise_interrupt(signal_number: int, frame: object) -> None:
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)  # A second signal must not abort the cleanup.
    raise KeyboardInterrupt


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    for stop_signal in _STOP_SIGNALS:
        # Under nohup, SIGHUP stays ignored.
        if stop_signal != signal.SIGHUP or signal.getsignal(stop_signal) != signal.SIG_IGN:
            signal.signal(stop_signal, _raise_interrupt)
    try:
        app()
    except ThoughtbeamError as error:
        print(f"Error: {escape_control_characters(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInput) else 1)
