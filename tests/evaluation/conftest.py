import shutil
from pathlib import Path

import pytest


@pytest.fixture
def released_files(tmp_path, monkeypatch):
    """Change to a copy of the files that release 0.1.0 wrote against the same simulated service.

    The HTML, CSS and JavaScript files are cut to their first lines, which identify them.
    """
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("release_0_1"), tmp_path / "released"))
