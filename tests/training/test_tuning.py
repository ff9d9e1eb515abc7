"""Fits `auto` to recorded traces, and serves with the result."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks.simulation.cluster import make_query, start_cluster
from tests.support.evaluation import run_questions, train_scorer, write_file
from thoughtbeam.cli.main import app
from thoughtbeam.errors import InvalidInput, StartupError
from thoughtbeam.evaluation.pools import RecordedTrace, build_pool
from thoughtbeam.models.files import ModelFiles
from thoughtbeam.models.profiles import DEFAULT_CPU_MODEL, get_model_profile
from thoughtbeam.models.tuning_file import load_tuning
from thoughtbeam.schema.tuning import Tuning, TuningValidation
from thoughtbeam.training import tuning as tuning_module
from thoughtbeam.training.calibration import compute_calibration_error
from thoughtbeam.training.tuning import fit_tuning, tune_and_validate

pytestmark = pytest.mark.anyio

VALIDATION = TuningValidation(
    questions=10, accuracy=0.6, cost=8, majority_accuracy=0.5, calibration_error=0, uncalibrated_error=0
)
INTERCEPT = {"coefficient": -50, "center": 0, "minimum": 1, "maximum": 1}
TUNING = Tuning(
    options={"traces": 12, "horizon": 9, "concurrency": 2},
    calibration={"intercept": INTERCEPT},
    validation=VALIDATION,
)


@pytest.fixture(autouse=True)
def few_replays(monkeypatch):
    monkeypatch.setattr(tuning_module, "_REPLAYED_TRACE_COUNT", 3000)


def generate_pools(signal, question_count=60):
    """Wrong traces share three answers. Only `signal`, "score" or "length", tells them from correct ones."""
    rng, pools = random.Random(0), []
    for _ in range(question_count):
        accuracy, traces = rng.uniform(0.1, 0.6), []
        for is_correct in (rng.random() < accuracy for _ in range(16)):
            tokens = rng.randint(800, 1200) // (2 if is_correct and signal == "length" else 1)
            score = rng.uniform(0.2, 0.5) + 0.3 * (is_correct and signal == "score")
            traces.append(
                RecordedTrace(tokens=tokens, answer="0" if is_correct else rng.choice("123"), score=score)
            )
        pools.append(build_pool("0", traces))
    return pools


@pytest.mark.parametrize("signal", ["score", "length"])
def test_tuning_finds_the_signal_and_beats_a_majority_of_its_cost_on_held_out_questions(signal):
    tuning, summaries = tune_and_validate(generate_pools(signal), 6, {}, lambda *_: None)
    assert tuning.options[f"{signal}_weight"] >= 1
    assert tuning.validation.accuracy > tuning.validation.majority_accuracy + 0.05 and tuning.beats_majority
    assert tuning.validation.cost < 7
    assert tuning.validation.calibration_error < tuning.validation.uncalibrated_error / 1.5
    costs = [summaries[f"auto, {effort}"].kv_reads for effort in ("low", "medium", "high")]
    assert costs == sorted(costs)


def test_validation_never_replays_a_question_with_a_tuning_that_was_fitted_to_it(monkeypatch):
    pools, fitted_ids, replayed_ids = generate_pools("score", 11), [], []
    replay_arms = tuning_module.replay_arms

    def record_fit(pools, cost):
        fitted_ids.append(set(map(id, pools)))
        return fit_tuning(pools, cost)

    def record_replay(pools, *arguments):
        assert fitted_ids[-1].isdisjoint(map(id, pools))
        replayed_ids.extend(map(id, pools))
        return replay_arms(pools, *arguments)

    monkeypatch.setattr(tuning_module, "fit_tuning", record_fit)
    monkeypatch.setattr(tuning_module, "replay_arms", record_replay)
    tune_and_validate(pools, 4, {}, lambda *_: None)
    assert sorted(replayed_ids) == sorted(map(id, pools)) == sorted(fitted_ids[-1])


def test_calibration_error_is_the_weighted_gap_within_bins():
    confidences, labels = np.array([0.1, 0.1, 0.9, 1.0]), np.array([0, 1, 1, 1])
    assert compute_calibration_error(confidences, labels) == pytest.approx((0.8 + 0.1) / 4)


@pytest.mark.parametrize(
    ("pools", "message"),
    [
        (generate_pools("score", 9), "at least 10 questions"),
        ([build_pool("1", [RecordedTrace(tokens=5, answer="1")] * 3)] * 10, "one has 3 traces"),
        ([build_pool("1", [RecordedTrace(tokens=5)] * 4)] * 10, "no recorded trace is correct"),
    ],
)
def test_unusable_recording_is_refused(pools, message):
    with pytest.raises(InvalidInput, match=message):
        tune_and_validate(pools, 8, {}, lambda *_: None)


async def test_tune_reads_a_run_and_replay_reads_its_file(simulated_service, load_question_rows, tmp_path):
    path, output = tmp_path / "run.jsonl", tmp_path / "tuning.json"
    await run_questions(simulated_service, path, load_question_rows(10), traces=6, detail=True, seed=0)
    completed = CliRunner().invoke(app, ["tune", str(path), "-o", str(output), "--cost", "3"])
    assert "auto, medium" in completed.output and "majority@6" in completed.output, completed.exception
    arguments = ["replay", str(path), "--method", "auto", "--json"]
    untuned, tuned = (
        json.loads(CliRunner().invoke(app, [*arguments, *extra]).stdout)["auto"]["tokens"]
        for extra in ([], ["--tuning", str(output)])
    )
    assert tuned < untuned
    refused = CliRunner().invoke(app, ["tune", str(path), "-o", str(path)])
    assert "is not a thoughtbeam tuning" in str(refused.exception)


async def test_tuning_sets_the_default_method_its_options_and_the_confidence(tokenizer_directory, tmp_path):
    path = write_file(tmp_path, "tuning.json", TUNING.model_dump_json())
    async with start_cluster(tokenizer_directory, {"length": 60, "seconds": 0}, tuning=str(path)) as cluster:
        result = await cluster.search(make_query(method=None))
        assert (result.method, result.settings.traces, result.settings.horizon) == ("auto", 12, 9)
        assert result.confidence < 1e-9
        assert (await cluster.search(make_query(method=None, horizon=3))).settings.horizon == 3
        assert (await cluster.search(make_query(method="majority"))).confidence < 1e-9
        for options in {"vote": "count"}, {"swap": 1}, {"scoring": "position"}:
            assert (await cluster.search(make_query(method=None, **options))).method == "gambit"
        assert "tuning" in (await cluster.astatus()).setup


async def test_tuning_that_lost_to_the_majority_leaves_the_default_method(tokenizer_directory, tmp_path):
    tuning = TUNING.model_copy(update={"validation": VALIDATION.model_copy(update={"accuracy": 0.4})})
    path = write_file(tmp_path, "tuning.json", tuning.model_dump_json())
    async with start_cluster(tokenizer_directory, {"length": 60, "seconds": 0}, tuning=str(path)) as cluster:
        assert (await cluster.search(make_query(method=None))).method == "gambit"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"digests": {"scorer file": "0"}}, "fitted to traces of another scorer"),
        ({"digests": {"model files": "0"}}, "fitted to traces of another model"),
        ({"version": 2}, "does not hold a tuning that this release reads: .*version"),
    ],
)
def test_tuning_of_another_model_scorer_or_version_is_refused(
    tokenizer_directory, tmp_path, changes, message
):
    path = write_file(tmp_path, "tuning.json", json.dumps(TUNING.model_dump() | changes))
    with pytest.raises(StartupError, match=message):
        load_tuning(str(path), ModelFiles("tiny", tokenizer_directory, None))


def test_bundled_tuning_applies_only_with_the_bundled_scorer(tokenizer_directory, tiny_scorer):
    profile = get_model_profile(DEFAULT_CPU_MODEL)
    files = ModelFiles(DEFAULT_CPU_MODEL, tokenizer_directory, profile.scorer, profile)
    tuning = load_tuning(None, files)
    assert tuning.digests["scorer file"] == files.compute_digests()["scorer file"]
    assert load_tuning("none", files) is load_tuning(None, replace(files, scorer=tiny_scorer)) is None


async def test_train_scorer_stores_a_tuning_from_its_held_out_questions(
    simulated_service, load_question_rows, tokenizer_directory, tmp_path
):
    path = tmp_path / "scorer.safetensors"
    await train_scorer(simulated_service, path, load_question_rows(50), traces=6)
    tuning = load_tuning(None, ModelFiles("tiny", tokenizer_directory, path))
    assert tuning.validation.questions == 10 and tuning.options["score_weight"] > 0
