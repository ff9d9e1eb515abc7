"""The commands that work on files. Each validates its files before it loads a model."""

import asyncio
from collections.abc import Iterable
from functools import partial
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from thoughtbeam.cli import tables
from thoughtbeam.cli.display import ProgressDisplay
from thoughtbeam.cli.options import SearchFlags, add_options, select_provided_options
from thoughtbeam.cli.questions import add_question_options, load_questions
from thoughtbeam.cli.service import (
    OMITTED_UNLESS_SERVING,
    Config,
    Url,
    add_verifiers,
    open_client,
    resolve_settings,
    start_service,
)
from thoughtbeam.errors import ThoughtbeamError
from thoughtbeam.evaluation import ThinkingLayout
from thoughtbeam.schema.options import Options
from thoughtbeam.settings import Settings
from thoughtbeam.training import DEFAULT_TUNING_COST, ScorerKind

if TYPE_CHECKING:
    from thoughtbeam.evaluation.journal import Journal

_SAMPLING_OPTIONS = {
    *("traces", "max_tokens", "seed", "temperature", "top_k", "top_p", "min_p", "stride"),
    *("instruction", "chat_template_kwargs", "verifier"),
}
_REPLAY_OPTIONS = {
    "max_tokens",
    "budget",
    "effort",
    "vote",
    "consensus",
    "variant",
    "window",
    "voters",
    "horizon",
    "concurrency",
}

Sources = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...",
        help="JSONL, JSON, CSV, Excel or Parquet files, Hugging Face data sets, or word-problems:COUNT:SEED.",
    ),
]
AcceptChanges = Annotated[
    bool,
    typer.Option("--accept-changes", help="Resume although the model, a setting or an answer has changed."),
]
Methods = Annotated[
    list[str], typer.Option("--method", help="NAME, or NAME:OPTION=VALUE,... Give it once for each method.")
]
PoolFiles = Annotated[
    list[Path], typer.Argument(metavar="POOL...", help="Pool files, or results of majority.")
]
TraceCounts = Annotated[list[int] | None, typer.Option("--traces", help="Give it several times to sweep.")]


@add_options(Settings, "Service", omit=OMITTED_UNLESS_SERVING)
@add_options(SearchFlags, "Search")
@add_question_options
def run(
    sources: Sources,
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSONL file of results.")],
    accept_changes: AcceptChanges = False,
    url: Url = None,
    config: Config = None,
    **values: Any,
) -> None:
    """Answer a file of questions, one result a line. The same command resumes."""
    from thoughtbeam.evaluation.bulk import answer_questions
    from thoughtbeam.evaluation.journal import Journal

    options, settings = (
        Options.parse(select_provided_options(SearchFlags, values)),
        resolve_settings(url, config, values),
    )
    questions = load_questions(sources, values, settings, [options.verifier], "run")
    with (
        Journal(output, questions, options, accept_changes) as journal,
        ProgressDisplay() as display,
        open_client(url, settings, [options], display) as service,
    ):
        asyncio.run(answer_questions(service, journal, partial(_report_progress, display, "Answered")))
    print(f"{journal.answered:,} of {len(questions):,} questions are answered in {output}")
    _raise_failures([journal])


@add_options(Settings, "Service", omit=OMITTED_UNLESS_SERVING)
@add_options(SearchFlags, "Search", omit=("method", "traces"))
@add_question_options
def eval(
    sources: Sources,
    methods: Methods,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The directory for the results and the report.")
    ],
    trace_counts: TraceCounts = None,
    diversity: Annotated[
        bool,
        typer.Option(
            "--diversity", help="Measure how the traces differ. It implies --detail, and loads --embedder."
        ),
    ] = False,
    accept_changes: AcceptChanges = False,
    url: Url = None,
    config: Config = None,
    **values: Any,
) -> None:
    """Compare methods on questions with known answers. The same command resumes."""
    from thoughtbeam.evaluation.arms import parse_method_specs
    from thoughtbeam.evaluation.comparison import Comparison
    from thoughtbeam.policies.registry import load_methods

    settings = resolve_settings(url, config, values)
    shared_options = {"seed": 0, **select_provided_options(SearchFlags, values)}
    arms = parse_method_specs(methods, trace_counts or [], shared_options, load_methods(settings.policies))
    questions = load_questions(
        sources, values, settings, [options.verifier for options in arms.values()], "eval"
    )
    embedder = settings.embedder if diversity else None
    with (
        Comparison(output, questions, arms, accept_changes, embedder) as comparison,
        ProgressDisplay() as display,
        open_client(url, settings, arms.values(), display) as service,
    ):
        summaries = asyncio.run(comparison.run(service, partial(_report_progress, display)))
    print(f"{tables.format_comparison_table(summaries)}\n\nThe report is {output / 'report.html'}")
    _raise_failures(comparison.journals.values())


@add_options(SearchFlags, "Search", omit=SearchFlags.model_fields.keys() - _REPLAY_OPTIONS)
def replay(
    files: PoolFiles,
    methods: Methods,
    trace_counts: TraceCounts = None,
    draws: Annotated[int, typer.Option(min=1, help="Random draws of each question's traces.")] = 24,
    seed: Annotated[int, typer.Option(help="The seed of the draws.")] = 0,
    kv_tokens: Annotated[
        int | None, typer.Option(min=1, help="The KV memory of a search whose method evicts, in tokens.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the statistics as JSON.")] = False,
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings, for its policies.")] = None,
    tuning: Annotated[Path | None, typer.Option(help="A file from tune, for the options of auto.")] = None,
    **values: Any,
) -> None:
    """Run methods over recorded traces, with no model."""
    from thoughtbeam.evaluation import replay
    from thoughtbeam.evaluation.arms import parse_method_specs
    from thoughtbeam.evaluation.pools import read_pools
    from thoughtbeam.models.tuning_file import read_tuning
    from thoughtbeam.policies.registry import load_methods

    policy_classes = load_methods(resolve_settings(None, config, {}).policies)
    arms = parse_method_specs(
        methods, trace_counts or [], select_provided_options(SearchFlags, values), policy_classes
    )
    if tuning:
        arms = replay.apply_tuning(arms, read_tuning(tuning))
    with ProgressDisplay() as display:
        pools = [pool for file in files for pool in read_pools(file)]
        on_progress = partial(display.show_job_progress, "Replayed")
        summaries = replay.replay_pools(pools, arms, policy_classes, draws, seed, on_progress, kv_tokens)
    fields = {key: summary.model_dump() for key, summary in summaries.items()}
    print(dumps(fields) if json else tables.format_replay_table(summaries))


def tune(
    files: PoolFiles,
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSON file to write.")],
    cost: Annotated[
        float,
        typer.Option(min=2, max=64, help="The mean cost to allow a question, as a number of whole traces."),
    ] = DEFAULT_TUNING_COST,
) -> None:
    """Fit auto and the confidence to recorded traces, and show accuracy against cost on held-out ones."""
    from thoughtbeam.evaluation.pools import read_pools, read_recording_digests
    from thoughtbeam.training.tuning import TUNING_FILE, tune_and_validate

    TUNING_FILE.check_replaceable(output)
    with ProgressDisplay() as display:
        pools = [pool for file in files for pool in read_pools(file)]
        on_progress = partial(display.show_job_progress, "Fitted")
        report = tune_and_validate(pools, cost, read_recording_digests(files), on_progress)
    TUNING_FILE.write(output, report.tuning.model_dump_json(indent=2).encode() + b"\n")
    print(f"{tables.format_tuning_report(report)}\n\nThe tuning is {output}. Pass it as --tuning.")


def pool(
    files: PoolFiles,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .parquet file to write.")],
) -> None:
    """Store what replay needs of recorded traces in one compact file, without their text."""
    from thoughtbeam.evaluation.compact_pools import write_rows
    from thoughtbeam.evaluation.pools import read_pools

    write_rows(output, (pool.build_row() for file in files for pool in read_pools(file)))
    print(f"The pool is {output}")


def export(
    files: Annotated[list[Path], typer.Argument(metavar="RESULTS...", help="Files that run or eval wrote.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .jsonl or .parquet file to write.")],
    thinking: Annotated[
        ThinkingLayout,
        typer.Option(help="Keep the thinking in a message's content, in a field of its own, or not at all."),
    ] = "auto",
    token_ids: Annotated[
        bool, typer.Option("--token-ids", help="Add the exact token ids and their log-probabilities.")
    ] = False,
) -> None:
    """Write the completed, correct and distinct traces of a run as chat training data."""
    from thoughtbeam.evaluation.export import Exporter
    from thoughtbeam.evaluation.training_files import write_training_file

    exporter = Exporter(thinking, token_ids)
    write_training_file(output, exporter.read_rows(files))
    print(f"{exporter.row_count:,} traces are in {output}. {exporter.format_skipped()}".strip())


@add_options(
    Settings, "Service", omit=(*OMITTED_UNLESS_SERVING, "scorer", "tuning", "distillers", "embedder")
)
@add_options(SearchFlags, "Sampling", omit=SearchFlags.model_fields.keys() - _SAMPLING_OPTIONS)
@add_question_options
def train_scorer(
    sources: Sources,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .safetensors file to write.")],
    kind: Annotated[
        ScorerKind,
        typer.Option(
            help="STEP's MLP, the same on every token of short traces, or Gambit's history-aware one."
        ),
    ] = "mlp",
    accept_changes: AcceptChanges = False,
    config: Config = None,
    **values: Any,
) -> None:
    """Sample and grade traces, and train a scorer on their hidden states. The same command resumes."""
    from thoughtbeam.training.job import ScorerJob

    settings = resolve_settings(
        None, config, {**values, "scorer": "confidence", "tuning": "none", "distillers": 0}
    )
    settings = add_verifiers(settings, [values["verifier"]])
    questions = load_questions(sources, values, settings, [values["verifier"]], "train-scorer")
    with (
        ScorerJob(
            output, questions, kind, select_provided_options(SearchFlags, values), accept_changes
        ) as job,
        ProgressDisplay() as display,
    ):
        with start_service(settings, display) as service:
            asyncio.run(job.collect_features(service, partial(_report_progress, display, "Sampled")))
        report = job.train_scorer(partial(display.show_job_progress, "Epochs"))
    print(f"{tables.format_training_report(report)}\n\nThe scorer is {output}")
    _raise_failures([job.journal])


def _report_progress(display: ProgressDisplay, job: str, journal: "Journal") -> None:
    display.show_job_progress(job, journal.answered + journal.failed, len(journal.questions), journal.failed)


def _raise_failures(journals: "Iterable[Journal]") -> None:
    for journal in journals:
        if journal.last_error:
            raise ThoughtbeamError(
                f"{journal.failed:,} of the questions in {journal.path} failed, and the same command retries "
                f"them. Question {journal.last_error.id}: {journal.last_error.error.message}"
            )
