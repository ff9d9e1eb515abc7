"""Runs methods one after another on the same questions and seeds, and writes their summary and report."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any, Self

from thoughtbeam.api import page
from thoughtbeam.evaluation import outputs
from thoughtbeam.evaluation.bulk import Service, answer_questions
from thoughtbeam.evaluation.diversity import measure_diversity
from thoughtbeam.evaluation.journal import Journal, ResultRecord
from thoughtbeam.evaluation.questions import Questions
from thoughtbeam.evaluation.report import LISTED_QUESTIONS, render_report
from thoughtbeam.evaluation.saved import write_search_page
from thoughtbeam.evaluation.summary import Outcome, Summary, grade_result, summarize_outcomes
from thoughtbeam.models.embedder import Embedder
from thoughtbeam.policies import Majority
from thoughtbeam.policies.events import Finished, Standing
from thoughtbeam.policies.voting import count_votes
from thoughtbeam.schema.options import Options
from thoughtbeam.schema.status import Status


class Comparison:
    """Raises `InvalidInput` on construction if it would replace a file that is not a comparison's."""

    def __init__(
        self,
        output_directory: Path,
        questions: Questions,
        arms: Mapping[str, Options],
        accept_changes: bool = False,
        diversity_embedder: str | None = None,
    ) -> None:
        """With `diversity_embedder`, that model compares the traces' texts, so `arms` run with `detail`."""
        if diversity_embedder:
            arms = {key: options.model_copy(update={"detail": True}) for key, options in arms.items()}
        self._directory, self._questions, self._arms = output_directory, questions, arms
        self._positions = list(filter(questions.includes, range(len(questions.digests))))
        self._listed_positions = set(self._positions[:LISTED_QUESTIONS])
        for name, kind in self._list_outputs():
            kind.check_replaceable(output_directory / name)
        self.journals: dict[str, Journal] = {}
        journals_by_options: dict[Options, Journal] = {}
        with ExitStack() as stack:
            for key, options in arms.items():
                run_options = _get_run_options(options)
                if run_options not in journals_by_options:
                    path = output_directory / _get_results_name(key, run_options)
                    journal = Journal(path, questions, run_options, accept_changes)
                    journals_by_options[run_options] = stack.enter_context(journal)
                self.journals[key] = journals_by_options[run_options]
            self._embedder_name = diversity_embedder
            self._embedder = Embedder(diversity_embedder) if diversity_embedder else None
            self._close = stack.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    async def run(self, service: Service, on_progress: Callable[[str, Journal], None]) -> dict[str, Summary]:
        status = await service.astatus()
        first_keys: dict[Journal, str] = {}
        for key, journal in self.journals.items():
            first_keys.setdefault(journal, key)
        for journal in first_keys:
            journal.prepare_run(status)  # Refuse a changed service before any method runs.
        for journal, key in first_keys.items():
            await answer_questions(service, journal, partial(on_progress, key))
        return self._write_outputs(status)

    def _list_outputs(self) -> Iterator[tuple[str, outputs.OutputKind]]:
        yield "summary.json", outputs.SUMMARY
        yield "manifest.json", outputs.MANIFEST
        yield "report.html", outputs.REPORT
        for name in page.read_assets():
            yield f"searches/{name}", outputs.PAGE_ASSETS[Path(name).suffix]
        for key, position in itertools.product(self._arms, self._listed_positions):
            yield _get_page_name(key, position), outputs.SEARCH_PAGE

    def _write_outputs(self, status: Status) -> dict[str, Summary]:
        outcomes = {key: self._grade_arm(key) for key in self._arms}
        summaries = summarize_outcomes(
            {key: [outcomes[key][position] for position in self._positions] for key in outcomes},
            self._questions.ungradable_count,
        )
        manifest = self._build_manifest(status)
        summary_fields = {key: summary.model_dump() for key, summary in summaries.items()}
        outputs.SUMMARY.write(self._directory / "summary.json", _serialize_json(summary_fields))
        outputs.MANIFEST.write(self._directory / "manifest.json", _serialize_json(manifest))
        report = render_report(summaries, manifest, self._questions, outcomes)
        outputs.REPORT.write(self._directory / "report.html", report.encode(errors="replace"))
        for name, content in page.read_assets().items():
            outputs.PAGE_ASSETS[Path(name).suffix].write(
                self._directory / "searches" / name, content.encode()
            )
        return summaries

    def _grade_arm(self, key: str) -> list[Outcome]:
        """Write the arm's search pages, and return its outcomes by position. Skipped rows get a filler."""
        options = self._arms[key]
        outcomes = [Outcome("failed", None, 0)] * len(self._questions.digests)
        for line in self.journals[key]:
            if (
                isinstance(line, ResultRecord)
                and options.method == "majority"
                and options.get_method_option("vote") == "score"
            ):
                line = line if line.settings.get_method_option("vote") == "score" else _recount_by_score(line)
            outcome = grade_result(line)
            if isinstance(line, ResultRecord) and self._embedder:
                outcome = outcome._replace(diversity=measure_diversity(line, self._embedder))
            if isinstance(line, ResultRecord) and line.position in self._listed_positions:
                page_name = _get_page_name(key, line.position)
                write_search_page(self._directory / page_name, line, inline_assets=False)
                outcome = outcome._replace(page=page_name)
            outcomes[line.position] = outcome
        return outcomes

    def _build_manifest(self, status: Status) -> dict[str, Any]:
        return {
            "version": 1,
            "written": datetime.now(UTC).isoformat(timespec="seconds"),
            "questions": {
                "sources": self._questions.sources,
                "count": len(self._questions),
                "digest": blake2b(self._questions.digests, digest_size=6).hexdigest(),
                "ungradable": self._questions.ungradable_rows,
            },
            "service": {"model": status.model, "scorer": status.scorer, **status.setup},
            "engines": [
                engine.model_dump(include={"device", "attention", "kv_tokens"}) for engine in status.engines
            ],
            "versions": status.versions,
            "diversity_embedder": self._embedder_name,
            "methods": {
                key: {"results": journal.path.name, **self._arms[key].model_dump(exclude_none=True)}
                for key, journal in self.journals.items()
            },
        }


def _serialize_json(content: object) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def _get_run_options(options: Options) -> Options:
    """Return the options to run for an arm. Arms that would sample the same traces get equal options."""
    if options.method == "majority" and not options.explore:
        return options.model_copy(update={"vote": None})
    return options.model_copy(update={"traces": None}) if options.method == "single" else options


def _get_results_name(key: str, run_options: Options) -> str:
    """The name omits the options that all arms share, so that changing one is detected in the same file."""
    name = re.sub(r"@\d+$", "", key)
    if run_options.get_method_option("vote") is None:
        name = re.sub(r"vote=\w+", "", name)
    return f"{_build_file_stem(name, run_options.traces)}.jsonl"


def _get_page_name(key: str, position: int) -> str:
    return f"searches/{_build_file_stem(key, position + 1)}.html"


def _build_file_stem(name: str, number: int | None) -> str:
    return "_".join([*re.findall(r"[\w.=+-]+", name), *([str(number)] if number else [])])


def _recount_by_score(line: ResultRecord) -> ResultRecord:
    """Return `line` with its vote weighted by score, using the answer groups that the search formed."""
    groups = {trace_id: str(index) for index, vote in enumerate(line.votes) for trace_id in vote.traces}
    policy = Majority(line.settings.model_copy(update={"vote": "score"}))
    for trace in line.traces:
        if trace.status == "completed":
            group = groups.get(trace.id)
            standing = Standing(trace.id, trace.tokens, trace.score)
            policy.handle(
                Finished(standing, False, group and trace.answer, group, trace.passed, trace.verifier_score)
            )
    candidates = count_votes(policy.completed, policy.weights())
    if not candidates:
        return line
    votes = [candidate.vote for candidate in candidates]
    update: dict[str, Any] = {"answer": votes[0].answer, "votes": votes, "share": None, "confidence": None}
    if (best_trace := candidates[0].best_trace) != line.text_trace:
        best = line.traces[best_trace]
        update |= {
            "text_trace": best.id,
            "text": best.text or "",
            "reasoning": best.reasoning,
            "reply": best.reply,
        }
    return line.model_copy(update=update)
