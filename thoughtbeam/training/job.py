"""Makes a scorer file from questions: samples traces, splits by question, trains, validates and saves."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, Self

from safetensors import SafetensorError, safe_open

from thoughtbeam.errors import InvalidInput, ThoughtbeamError
from thoughtbeam.evaluation.bulk import ProgressCallback, Service, answer_questions
from thoughtbeam.evaluation.journal import Journal, ResultRecord
from thoughtbeam.evaluation.outputs import OutputKind
from thoughtbeam.evaluation.pools import Pool, RecordedTrace, convert_result_to_pool
from thoughtbeam.evaluation.questions import Questions
from thoughtbeam.models.tuning_file import SCORER_METADATA_KEY
from thoughtbeam.schema.options import FeatureOptions, FeatureQuery
from thoughtbeam.training import DEFAULT_TUNING_COST, ScorerKind, features
from thoughtbeam.training.tuning import TuningReport, tune_and_validate
from thoughtbeam.training.validation import ScoredTrace, Validation, validate_signals

_DEFAULT_OPTIONS = {"traces": 16, "seed": 0}


def _is_scorer(path: Path) -> bool:
    """Tensor names such as `net.0.weight` are common in other networks, so the metadata must match too."""
    try:
        with safe_open(path, "numpy") as file:
            has_first_layer = bool({"net.0.weight", "embed.1.weight"} & set(file.keys()))
            return has_first_layer and "format_version" in (file.metadata() or {})
    except SafetensorError:
        return False


_SCORER_FILE = OutputKind("scorer", _is_scorer)


class TrainingReport(NamedTuple):
    validations: dict[str, Validation | None]
    """The scorer's AUC on the held-out questions of each source."""
    tuning: TuningReport | None


class ScorerJob:
    """Trains the scorer at `output`, and keeps the sampled states in a directory beside it."""

    def __init__(
        self,
        output: Path,
        questions: Questions,
        kind: ScorerKind,
        sampling_options: Mapping[str, Any],
        accept_changes: bool = False,
    ) -> None:
        if output.suffix != ".safetensors":
            raise InvalidInput(f"the output must be a file whose name ends in .safetensors, not {output}")
        _SCORER_FILE.check_replaceable(output)
        fixed_options = {"method": "majority", "detail": True, "every_token": kind == "pooled"}
        options = FeatureOptions.parse({**_DEFAULT_OPTIONS, **sampling_options, **fixed_options})
        if options.traces == 1 or options.temperature == 0:
            raise InvalidInput("a question's traces must differ: sample at least 2, at a temperature above 0")
        self._output, self._kind = output, kind
        self._validation_sources = select_validation_questions(questions)
        if not self._validation_sources:
            raise InvalidInput("a scorer needs at least 2 different questions, and does well with hundreds")
        directory = output.with_suffix(".features")
        features.check_features_replaceable(directory, len(questions.digests))
        self.journal = Journal(directory / "results.jsonl", questions, options, accept_changes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.journal.__exit__()

    async def collect_features(self, service: Service, on_progress: ProgressCallback) -> None:
        store_features = partial(features.store_features, self.journal.path.parent)
        # A forced answer says nothing about its trace's thoughts.
        await answer_questions(
            service, self.journal, on_progress, FeatureQuery, store_features, {"force_answer": False}
        )

    def train_scorer(self, on_progress: Callable[[int, int], None]) -> TrainingReport:
        """Write the scorer, with a tuning if enough questions are held out."""
        from safetensors.torch import save

        from thoughtbeam.sidecars.scorer_file import FORMAT_VERSION
        from thoughtbeam.training import fitting

        examples = sorted(features.read_examples(self.journal), key=lambda item: item.question_position)
        training_set = [item for item in examples if item.question_position not in self._validation_sources]
        labels = {(item.question_position, item.is_correct) for item in training_set}
        if not any((position, not is_correct) in labels for position, is_correct in labels):
            raise ThoughtbeamError(
                f"no training question has both right and wrong traces in {self.journal.path}: "
                "add questions that the model gets right some of the time"
            )
        network = fitting.train_network(self._kind, training_set, self.journal.options["seed"], on_progress)
        completed = [example for example in examples if example.is_completed]
        held_out = [
            (example, fitting.score_example(network, example))
            for example in examples
            if example.question_position in self._validation_sources
        ]
        tuning_report = self._tune_auto(held_out)
        validations = {
            source: validate_signals(
                trace
                for example, trace in held_out
                if example.is_completed and self._validation_sources[example.question_position] == source
            )
            for source in self.journal.questions.sources
        }
        metadata = {
            "format_version": FORMAT_VERSION,
            "model": self.journal.service["model"],
            "typical_length": str(round(median(example.token_count for example in completed))),
            "scores_endings": "true",
            "pools": json.dumps(self._kind == "pooled"),
            "training": json.dumps({"questions": self.journal.answered, "options": self.journal.options}),
            "validation": json.dumps(
                [[Path(source).name, item and item.model_dump()] for source, item in validations.items()]
            ),
        }
        if tuning_report:
            metadata[SCORER_METADATA_KEY] = tuning_report.tuning.model_dump_json()
        _SCORER_FILE.write(self._output, save(network.cpu().state_dict(), metadata))
        return TrainingReport(validations, tuning_report)

    def _tune_auto(self, held_out: list[tuple[features.Example, ScoredTrace]]) -> TuningReport | None:
        """Only held-out traces serve, since the network's scores of its training traces are too accurate."""
        scored_traces = {(example.question_position, example.trace_id): trace for example, trace in held_out}
        try:
            pools = [
                _rescore_pool(convert_result_to_pool(line), line.position, scored_traces)
                for line in self.journal
                if isinstance(line, ResultRecord) and line.position in self._validation_sources
            ]
            return tune_and_validate(pools, DEFAULT_TUNING_COST, {}, lambda *_: None)
        except InvalidInput:  # There are too few questions, or a verifier labelled them.
            return None


def _rescore_pool(pool: Pool, position: int, scored_traces: Mapping[tuple[int, int], ScoredTrace]) -> Pool:
    traces = []
    for trace_id, trace in enumerate(pool.traces):
        scored = scored_traces.get((position, trace_id))
        traces.append(
            RecordedTrace(
                **trace.model_dump(include={"tokens", "answer", "truncated"}),
                thought_ends=scored.thought_ends.tolist() if scored else [],
                thought_scores=scored.signals["scorer"].tolist() if scored else [],
            )
        )
    return pool._replace(traces=traces)


def select_validation_questions(questions: Questions) -> dict[int, str]:
    """Return the source, by position, of every fifth distinct prompt and of its repeats.

    Appending questions does not change the selection among the earlier ones.
    """
    indices: dict[str, int] = {}
    return {
        question.position: question.source
        for question in questions
        if indices.setdefault(json.dumps(question.prompt), len(indices)) % 5 == 1
    }
