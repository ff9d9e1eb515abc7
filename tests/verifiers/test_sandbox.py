import socket

import pytest

from thoughtbeam.verifiers import sandbox
from thoughtbeam.verifiers.sandbox import run_program


def test_program_has_stdin_threads_the_standard_library_and_a_private_tmp():
    source = (
        "import decimal, os, threading, zlib\nassert not os.listdir('/tmp')\nopen('/tmp/a', 'w').write('a')\n"
        "threading.Thread(target=lambda: print(input())).start()"
    )
    assert [run_program(source, "é\n") for _ in range(2)] == [("é\n", None)] * 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("bytearray(2 << 30)", "MemoryError"),
        ("import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "not allowed"),
        ("import os\nos.fork()", "not implemented"),
        ("import os\nos.memfd_create('a')", "not implemented"),
        ("while True: print('a' * 10**6)", "File too large"),
        ("for name in 'ab': open(name, 'wb').write(bytes(40 << 20))", "No space left"),
        ("open('/usr/thoughtbeam-test', 'w')", "Read-only"),
        ("open('/thoughtbeam-test', 'w')", "Read-only"),
        ("import os\nos.environ['THOUGHTBEAM_API_KEY']", "KeyError"),
    ],
)
def test_program_that_exceeds_a_limit_fails(source, message, monkeypatch):
    monkeypatch.setenv("THOUGHTBEAM_API_KEY", "sesame")
    assert message in run_program(source).error


def test_host_files_are_neither_readable_nor_writable(tmp_path):
    (path := tmp_path / "private.txt").write_text("private")
    for source in f"print(open({str(path)!r}).read())", f"open({str(path)!r}, 'w').write('changed')":
        assert "FileNotFoundError" in run_program(source).error
    assert path.read_text() == "private"


def test_program_cannot_reach_a_server_on_the_hosts_loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"import socket\nsocket.socket().connect({server.getsockname()!r})"
        assert "ConnectionRefusedError" in run_program(source).error


def test_sleeping_program_is_killed(monkeypatch):
    monkeypatch.setattr(sandbox, "_WALL_SECONDS", 0.5)
    assert run_program("import time\ntime.sleep(100)").error == "it ran for over 0.5 seconds"
