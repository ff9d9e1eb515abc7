import json

import numpy as np
import pytest
from safetensors import safe_open

from benchmarks.simulation.cluster import HIDDEN
from tests.support.evaluation import train_scorer
from thoughtbeam.errors import InvalidInput, ThoughtbeamError
from thoughtbeam.sidecars.scorer_file import read_scorer
from thoughtbeam.training import fitting
from thoughtbeam.training.job import select_validation_questions
from thoughtbeam.training.validation import ScoredTrace, compute_auc, validate_signals

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def shrink_training(monkeypatch):
    """Shrink the shuffle buffer so that one epoch fills it several times."""
    monkeypatch.setattr(fitting, "_SHUFFLE_BUFFER_BYTES", 10_000)
    monkeypatch.setattr(fitting, "_MAX_EPOCHS", 12)


@pytest.mark.parametrize("kind", ["mlp", "pooled"])
async def test_a_scorer_learns_the_signal_in_the_hidden_states(
    simulated_service, load_question_rows, tmp_path, kind
):
    path, questions = tmp_path / "scorer.safetensors", load_question_rows(50)
    validations, examples = await train_scorer(simulated_service, path, questions, kind, stride=4)
    (validation,) = validations.values()
    final_aucs = {signal: by_fraction["100%"].mean for signal, by_fraction in validation.auc.items()}
    assert final_aucs["scorer"] > 0.9 > max(final_aucs["confidence"], final_aucs["length"])
    assert validation.questions <= 10

    scorer = read_scorer(path, HIDDEN)
    assert scorer.uses_mean_pooling == (kind == "pooled") and scorer.typical_length == round(
        np.median([example.token_count for example in examples])
    )
    scores = np.array(
        [fitting.score_example(scorer.network, example).signals["scorer"].mean() for example in examples]
    )
    assert compute_auc(scores, np.array([example.is_correct for example in examples])) > 0.9
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert (metadata["format_version"], metadata["model"]) == ("1", "tiny")
    assert json.loads(metadata["validation"]) == [["questions.jsonl", validation.model_dump(mode="json")]]


async def test_the_history_scorer_trains_on_what_was_already_sampled(
    simulated_service, load_question_rows, tmp_path, monkeypatch
):
    monkeypatch.setattr(fitting, "_MAX_EPOCHS", 5)
    path, questions = tmp_path / "scorer.safetensors", load_question_rows(40)
    await train_scorer(simulated_service, path, questions, stride=4)
    generated = simulated_service.decoders[0].generated
    validations, _ = await train_scorer(simulated_service, path, questions, "history", stride=4)
    assert simulated_service.decoders[0].generated == generated
    assert next(iter(validations.values())).auc["scorer"]["100%"].mean > 0.8
    assert hasattr(read_scorer(path, HIDDEN).network, "score_next_thought")


async def test_questions_without_mixed_labels_give_no_file(simulated_service, load_question_rows, tmp_path):
    path = tmp_path / "scorer.safetensors"
    with pytest.raises(InvalidInput, match="at least 2 different questions"):
        await train_scorer(
            simulated_service, path, load_question_rows([{"question": "Why?", "answer": 1}] * 5)
        )
    with pytest.raises(ThoughtbeamError, match="no training question has both right and wrong"):
        await train_scorer(
            simulated_service,
            path,
            load_question_rows([{"question": f"Why {n}?", "answer": 9} for n in range(3)]),
        )
    assert not path.exists()


def test_a_repeated_question_is_never_both_trained_on_and_select_validation_questions(load_question_rows):
    positions = select_validation_questions(
        load_question_rows([{"question": f"Why {n % 52}?"} for n in range(104)])
    )
    assert len(positions) == 22 and all((position + 52) % 104 in positions for position in positions)


def test_auc_compares_only_within_a_question_and_only_the_prefix():
    def make_trace(position, is_correct, token_count, *scores):
        return ScoredTrace(
            position,
            is_correct,
            token_count,
            np.array([token_count // 2, token_count]),
            {"scorer": np.array(scores)},
        )

    easy = [make_trace(0, True, 8, 0.7, 1.0), make_trace(0, False, 10, 0.8, 0.7)]
    hard = [make_trace(1, True, 8, 0.1, 0.3), make_trace(1, False, 6, 0.2, 0.0)]
    validation = validate_signals([*easy, *hard, make_trace(2, True, 8, 0.0, 0.0)])
    means = {
        signal: [estimate.mean for estimate in by_fraction.values()]
        for signal, by_fraction in validation.auc.items()
    }
    assert (validation.questions, means) == (2, {"scorer": [0.5, 0, 1], "length": [0.5, 0.5, 0.5]})
    assert validate_signals(easy[:1]) is None
