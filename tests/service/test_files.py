"""The commands that work on files of questions, against the real service."""

import json
import signal

from benchmarks.processes import THOUGHTBEAM, launch_process, run_command, wait_until


def test_killed_run_resumes_with_no_lost_or_repeated_result(service, tmp_path):
    questions, output = tmp_path / "questions.csv", tmp_path / "out.jsonl"
    questions.write_text("Question\n" + "".join(f"What is {number} + 1?\n" for number in range(12)))
    command = [THOUGHTBEAM, "run", questions, "-o", output, "--url", service.url, "--detail"]
    command += ["--method=majority", "--traces=2", "--max-tokens=6"]
    with launch_process(*command, **service.environment) as process:
        wait_until(lambda: output.exists() and output.read_bytes().endswith(b"\n"))
        process.send_signal(signal.SIGKILL)
    lines_before = output.read_bytes().splitlines()
    service.wait_until_idle()

    completed = run_command(*command, **service.environment)
    assert (completed.returncode, completed.stdout) == (0, f"12 of 12 questions are answered in {output}\n")
    lines_after = output.read_bytes().splitlines()
    assert len(lines_before) < 12 and lines_after[: len(lines_before) - 1] == lines_before[:-1]
    lines = list(map(json.loads, lines_after))
    assert sorted(line["position"] for line in lines) == list(range(12))
    assert all(
        len(trace["token_ids"]) == len(trace["logprobs"]) > 0 for line in lines for trace in line["traces"]
    )


def test_eval_reports_a_failed_question_and_keeps_the_rest(service, tmp_path):
    rows = [{"question": "What is 2 + 2?", "answer": 4}, {"question": "word " * 9000, "answer": 4}]
    (questions := tmp_path / "questions.json").write_text(json.dumps(rows))
    options = ["--method=single", "--method=majority", "--traces=2", "--max-tokens=6", "--url", service.url]
    completed = run_command(THOUGHTBEAM, "eval", questions, "-o", tmp_path, *options, **service.environment)
    assert (
        completed.returncode == 1
        and "Question 2: the prompt, of" in completed.stderr
        and "report.html" in completed.stdout
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [(method["tokens"], method["failed"]) for method in summary.values()] == [(6, 1), (12, 1)]


def test_bad_file_is_refused_before_a_model_is_loaded(tmp_path):
    (questions := tmp_path / "questions.jsonl").write_text('{"question": "Why?", "answer": 1}\n{}{}')
    for command in (["run"], ["eval", "--method=single"], ["train-scorer"]):
        completed = run_command(
            THOUGHTBEAM, *command, questions, "-o", tmp_path / "out.safetensors", "--model=/missing"
        )
        assert (completed.returncode, completed.stderr.startswith(f"Error: {questions}, line 2: ")) == (
            2,
            True,
        )
