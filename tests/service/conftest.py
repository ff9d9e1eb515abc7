"""One `thoughtbeam serve`, with two engines on a small real model, shared by the tests of this package."""

from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml
from huggingface_hub.constants import HF_HOME

from benchmarks.processes import THOUGHTBEAM, find_free_port, launch_process, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
KEY = "sesame"


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    port, grpc_port, cache_directory = (
        find_free_port(),
        find_free_port(),
        str(tmp_path_factory.mktemp("cache")),
    )
    config = Path(cache_directory, "settings.yaml")
    policies = {
        "first-to-three": "examples.first_to_three:FirstToThree",
        "mine": "tests.support.custom_policies:StopAtQuorum",
    }
    config.write_text(
        yaml.dump({"model": MODEL, "embedder": EMBEDDER, "policies": policies, "verifiers": {"code": "code"}})
    )
    # A separate cache directory makes this the only service that `connect` can find.
    environment = {"THOUGHTBEAM_API_KEY": KEY, "XDG_CACHE_HOME": cache_directory, "HF_HOME": HF_HOME}
    with launch_process(
        THOUGHTBEAM,
        "serve",
        "--config",
        config,
        "--engines",
        2,
        "--port",
        port,
        "--grpc-port",
        grpc_port,
        **environment,
    ) as process:
        url, grpc_address = f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}"
        assert process.stdout.readline() == f"Serving {MODEL} at {url}, and gRPC at {grpc_address}\n", (
            process.stderr.read()
        )
        with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=200) as http:

            def count_live_traces():
                return sum(engine["live_traces"] for engine in http.get("/v1/status").json()["engines"])

            yield SimpleNamespace(
                model=MODEL,
                url=url,
                grpc_address=grpc_address,
                log_directory=next(
                    Path(open_file.path).parent
                    for descendant in process.list_descendants()
                    for open_file in descendant.open_files()
                    if open_file.path.endswith("raylet.out")
                ),
                key=KEY,
                http=http,
                process=process,
                environment=environment,
                wait_until_busy=lambda: wait_until(count_live_traces),
                wait_until_idle=lambda: wait_until(lambda: not count_live_traces(), timeout_seconds=10),
            )
        process.terminate()
        assert process.wait(30) == 0 and process.list_descendants() == []
