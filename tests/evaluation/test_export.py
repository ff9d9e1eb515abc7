import json
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from benchmarks.simulation.cluster import start_cluster
from tests.support.evaluation import run_questions, write_file
from tests.support.reasoning_families import FAMILIES
from thoughtbeam.cli import evaluation
from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation.export import Exporter
from thoughtbeam.evaluation.training_files import write_training_file
from thoughtbeam.models.tokenizer import INSTRUCTION

pytestmark = pytest.mark.anyio

RELEASED_RESULT = json.loads((Path(__file__).with_name("release_0_1") / "detail.jsonl").read_text())


def export_rows(paths, output, thinking="auto", token_ids=False):
    write_training_file(output, Exporter(thinking, token_ids).read_rows(paths))
    if output.suffix == ".parquet":
        return pq.read_table(output).to_pylist()
    return list(map(json.loads, output.read_text().splitlines()))


def write_results(directory, *overrides):
    """Write a copy of the released result, for a different question, with each of `overrides`."""
    lines = [
        RELEASED_RESULT | {"question": f"Why {index}?"} | fields for index, fields in enumerate(overrides)
    ]
    return write_file(directory, "results.jsonl", lines)


def override_settings(**values):
    return {"settings": RELEASED_RESULT["settings"] | values}


@pytest.mark.parametrize("options", [{}, {"instruction": "Be brief."}, {"instruction": ""}])
async def test_messages_and_token_ids_are_what_the_model_saw_and_wrote(
    simulated_service, load_question_rows, tmp_path, options
):
    prompts = [{"question": "Why?"}, {"messages": [{"role": "user", "content": "How?"}]}]
    prompts.append({"question": "Who?", "system": "Hi."})
    questions = load_question_rows([prompt | {"answer": 1} for prompt in prompts])
    path, tokenizer = tmp_path / "results.jsonl", simulated_service.tokenizer
    results = await run_questions(
        simulated_service, path, questions, method="gambit", traces=6, warmup=8, detail=True, **options
    )
    rows = export_rows([path], tmp_path / "train.jsonl", token_ids=True)
    assert sorted((row["id"], row["messages"][-1]["content"]) for row in rows) == sorted(
        {(result.id, trace.text) for result in results for trace in result.traces if trace.answer == "1"}
    )
    assert len({row["id"] for row in rows}) == 3 and any(row["sampling"]["inherited_tokens"] for row in rows)
    for row in rows:
        *prompt, reply = row["messages"]
        prompt_count = row["assistant_masks"].index(1)
        prompt_text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(row["input_ids"][:prompt_count]) == prompt_text
        assert tokenizer.decode(row["input_ids"][prompt_count:-1]) == reply["content"]
        assert len(row["input_ids"]) - prompt_count == len(row["logprobs"]) == row["sampling"]["tokens"]


@pytest.mark.parametrize("name", FAMILIES)
async def test_thinking_follows_the_reasoning_format(family_directories, load_question_rows, tmp_path, name):
    family, reply, path = FAMILIES[name], "It is \\boxed{1}.", tmp_path / "results.jsonl"
    engine = family.build_engine_options(f"Bye{family.closing_output}{reply}")
    async with start_cluster(family_directories[name], engine) as cluster:
        (result,) = await run_questions(cluster, path, load_question_rows(1), traces=1, instruction="")
    field = "thinking" if name == "harmony" else "reasoning_content"
    expected = {"inline": {"content": result.text}, "omit": {"content": reply}}
    expected["field"] = {"content": reply, field: result.reasoning}
    expected["auto"] = expected["field" if name in ("harmony", "gemma") else "inline"]
    for layout, fields in expected.items():
        (row,) = export_rows([path], tmp_path / "train.parquet", layout)
        assert row["messages"][-1] == {"role": "assistant", **fields}


def test_the_command_reads_released_runs_and_counts_what_it_skips(released_files):
    app = typer.Typer()
    app.command()(evaluation.export)
    with Path("detail.jsonl").open("a") as file:
        file.write('{"position":1,"id":"2","quest')  # The run was killed here.
    output = CliRunner().invoke(app, "detail.jsonl detail.jsonl -o train.jsonl --token-ids").stdout
    assert output == (
        "2 traces are in train.jsonl. "
        "Skipped unfinished traces: 12; incorrect traces: 2; duplicate traces: 2.\n"
    )
    row = json.loads(Path("train.jsonl").read_text().splitlines()[0])
    assert row["messages"] == [
        {"role": "user", "content": f"Why?\n\n{INSTRUCTION}"},
        {"role": "assistant", "content": "bb\n\ndhb\n\n\n\nhfcggah\n\n\\boxed{1}"},
    ]
    assert row["sampling"].items() >= {"method": "gambit", "inherited_tokens": 7, "temperature": 0.6}.items()


async def test_a_run_without_detail_exports_its_best_traces(simulated_service, load_question_rows, tmp_path):
    path, exporter = tmp_path / "results.jsonl", Exporter()
    results = await run_questions(simulated_service, path, load_question_rows(4), traces=5)
    texts = [row["messages"][-1]["content"] for row in exporter.read_rows([path])]
    assert texts and sorted(texts) == sorted(result.text for result in results if result.correct)
    assert "not stored (run with --texts)" in exporter.format_skipped()


def test_the_instruction_is_a_system_message_if_the_model_got_it_as_one(tmp_path):
    path = write_results(tmp_path, {}, {"instruction_role": "system"} | override_settings(instruction="Go."))
    roles = [row["messages"][0]["role"] for row in Exporter().read_rows([path])]
    assert roles == ["user", "user", "system", "system"]


@pytest.mark.parametrize(("expression", "has_field"), [("", True), ("{{ ''.split('</think>')[0] }}", False)])
async def test_thinking_is_a_field_if_the_template_takes_no_other_form(
    load_question_rows, tmp_path, expression, has_field
):
    family, path = FAMILIES["opened by the template"], tmp_path / "results.jsonl"
    family = family._replace(template=expression + "{{ messages[0].reasoning_content }}<think>\n\n")
    engine = family.build_engine_options("Bye</think>\\boxed{1}")
    async with start_cluster(family.save_tokenizer(tmp_path), engine) as cluster:
        await run_questions(cluster, path, load_question_rows(1), traces=1)
    (row,) = Exporter().read_rows([path])
    assert ("reasoning_content" in row["messages"][-1]) == has_field


cells = (
    st.none() | st.booleans() | st.integers() | st.just(2**70) | st.just(0.5) | st.text("a\u2028", max_size=2)
)


@settings(max_examples=30)
@given(st.lists(st.dictionaries(st.sampled_from("ab"), cells | st.lists(cells)), min_size=1, max_size=3))
def test_both_formats_hold_the_same_rows_with_one_type_for_each_column(tmp_path_factory, all_columns):
    directory = tmp_path_factory.mktemp("export")
    path = write_results(directory, *({"columns": columns} for columns in all_columns))
    rows = export_rows([path], directory / "train.jsonl")
    assert rows == export_rows([path], directory / "train.parquet")
    for name in set().union(*all_columns):
        assert len({type(row["columns"][name]) for row in rows}) == 1
        for row, columns in zip(rows[::2], all_columns, strict=True):
            value, expected = row["columns"][name], columns.get(name)
            assert value == expected or (json.loads(value) if value else None) == expected


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["json", "parquet"])
def test_datasets_loads_columns_that_first_appear_late(tmp_path, suffix):
    import datasets

    path = write_results(
        tmp_path, *[{"columns": {"level": 1}}] * 20, {"columns": {"level": "a", "tags": [1]}}
    )
    output = tmp_path / f"train.{suffix.replace('json', 'jsonl')}"
    rows = export_rows([path], output)
    options = {"chunksize": 4096} if suffix == "json" else {}
    read_dataset = getattr(datasets.Dataset, f"from_{suffix}")
    assert read_dataset(str(output), cache_dir=str(tmp_path / "cache"), **options).to_list() == rows


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"expected": "9"}, {}, "no trace to export.*incorrect traces: 3"),
        ({"expected": None}, {}, "without an expected answer: 1"),
        ({"question": [1, 2]}, {}, "question 1: its prompt is token ids"),
        ({"prompt_token_ids": None}, {"token_ids": True}, "needs a run with --detail"),
        (override_settings(stop=["a"]), {"token_ids": True}, "cannot be used with 'stop'"),
        ({"reasoning": "bb"}, {"thinking": "omit"}, "cannot separate"),
        ({}, {"thinking": "omit", "token_ids": True}, "would keep the thinking"),
        ({"event": "other"}, {}, "line 1, is not a result"),
    ],
)
def test_an_error_names_its_cause_and_keeps_the_earlier_export(tmp_path, overrides, options, message):
    export_rows([write_results(tmp_path, {})], output := tmp_path / "train.jsonl")
    content = output.read_bytes()
    with pytest.raises(InvalidInput, match=message):
        export_rows([write_results(tmp_path, overrides)], output, **options)
    assert output.read_bytes() == content and len(list(tmp_path.iterdir())) == 2


def test_template_arguments_are_exported_unless_they_differ(tmp_path):
    arguments = override_settings(chat_template_kwargs={"enable_thinking": False})
    row, _ = export_rows([write_results(tmp_path, arguments)], tmp_path / "train.parquet")
    assert row["chat_template_kwargs"] == {"enable_thinking": False}
    with pytest.raises(InvalidInput, match="differ in chat_template_kwargs"):
        export_rows([write_results(tmp_path, {}, arguments)], tmp_path / "train.parquet")


def test_only_an_export_is_replaced(tmp_path):
    results = write_results(tmp_path, {})
    pq.write_table(pa.table({"messages": [1]}), tmp_path / "mine.parquet")
    write_file(tmp_path, "mine.jsonl", [{"messages": []}])
    write_file(tmp_path, "text.parquet", "Mine")
    write_file(tmp_path, "mine.csv", "Mine")
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in contents:
        with pytest.raises(InvalidInput, match=r"will not be replaced|must end in"):
            export_rows([results], path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


@pytest.mark.parametrize("name", ["train.jsonl", "train.parquet"])
def test_memory_holds_a_small_part_of_a_large_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr("thoughtbeam.evaluation.training_files._ROW_GROUP_BYTES", 500_000)
    traces = [trace | {"text": f"{trace['id']}" * 10_000} for trace in RELEASED_RESULT["traces"]]
    export_rows([write_results(tmp_path, {})], output := tmp_path / name)  # This loads the lazy imports.
    path = write_results(tmp_path, *[{"traces": traces}] * 200)
    tracemalloc.start()
    try:
        write_training_file(output, Exporter().read_rows([path]))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 400 * 10_000 / 3
    if output.suffix == ".parquet":  # Arrow's memory is not traced.
        assert pq.read_metadata(output).num_row_groups >= 8
