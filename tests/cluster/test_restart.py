"""`thoughtbeam serve` with its default database, through SIGTERM and a restart."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import thoughtbeam
from benchmarks.processes import find_free_port, run_command, wait_until
from benchmarks.simulation.serve import launch_service

pytestmark = pytest.mark.slow


def test_sigterm_drains_and_only_the_next_service_resumes_the_search(tokenizer_directory, tmp_path):
    port, data_directory = find_free_port(), tmp_path / "data"
    client = thoughtbeam.connect(f"http://127.0.0.1:{port}")
    launch = partial(launch_service, tokenizer_directory, port, XDG_DATA_HOME=str(data_directory))
    with launch({"length": 2000, "seconds": 0.02}) as process, ThreadPoolExecutor() as executor:
        search_id = client.submit("Why?", method="majority", traces=2).id
        foreground = executor.submit(
            client.solve, "Why?", method="single", max_tokens=200, force_answer=False
        )
        wait_until(lambda: client.status().searches == 2)
        process.terminate()
        wait_until(lambda: (record := client.get_search(search_id)).status == "queued" and record.progress)
        with pytest.raises(thoughtbeam.Unavailable, match="stopping"):
            client.submit("Why?")
        assert foreground.result().usage.generated_tokens == 200
        assert process.wait(30) == 0 and process.list_descendants() == []

    database = data_directory / "thoughtbeam/searches.sqlite"
    contents = [path.read_bytes() for path in sorted(database.parent.iterdir())]
    (config := tmp_path / "settings.yaml").write_text(f"database_url: sqlite:///{database}")
    command = sys.executable, "-m", "benchmarks.simulation.serve", "{}", "solve", "Why?", "--config", config
    run_command(*command, "--model", tokenizer_directory).check_returncode()
    assert contents == [path.read_bytes() for path in sorted(database.parent.iterdir())]

    with launch({"length": 2000, "seconds": 0}):
        result = client.get_result(search_id)
        assert result.usage.complete
        expected = client.solve("Why?", method="majority", traces=2, seed=result.settings.seed)
        assert result.usage.generated_tokens == expected.usage.generated_tokens
