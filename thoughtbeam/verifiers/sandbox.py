"""Runs an untrusted Python program under bubblewrap, with no network, no host files and limited resources."""

import errno
import os
import platform
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from thoughtbeam.errors import StartupError

MEMORY_BYTES = 1 << 30
CPU_SECONDS = 6

_FILE_BYTES = 64 << 20  # For each file, for the output, and for /tmp as a whole.
_WALL_SECONDS = 3 * CPU_SECONDS  # A busy machine must not fail a program that is fast enough.
_MAX_ERROR_BYTES = 300
_SYSTEM_DIRECTORIES = "/usr", "/lib", "/lib64"
_LIMITS = {"AS": MEMORY_BYTES, "CPU": CPU_SECONDS, "FSIZE": _FILE_BYTES, "NOFILE": 16, "CORE": 0}
# A hard limit can be raised only with a capability, and the sandbox drops them all.
_LAUNCHER = f"""
import resource, runpy
for name, limit in {_LIMITS}.items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
runpy.run_path("/program.py", run_name="__main__")
"""


class _SystemCalls(NamedTuple):
    audit_architecture: int
    clone: int
    denied: tuple[int, ...]
    """fork, vfork, shmget, msgget, semget and memfd_create, which get memory outside the address space."""


_CLONE3, _IO_URING_SETUP, _X32_BIT, _CLONE_THREAD = 435, 425, 0x40000000, 0x10000
_SYSTEM_CALLS = {
    "x86_64": _SystemCalls(0xC000003E, 56, (57, 58, 29, 68, 64, 319)),
    "aarch64": _SystemCalls(0xC00000B7, 220, (194, 186, 190, 279)),
}


class ProgramOutput(NamedTuple):
    stdout: str
    error: str | None
    """Why the program failed, or None if it exited with status 0."""


def run_program(source: str, stdin: str = "") -> ProgramOutput:
    with (
        tempfile.TemporaryFile() as program_file,
        tempfile.TemporaryFile() as filter_file,
        tempfile.TemporaryFile() as stdout_file,
        tempfile.TemporaryFile() as stderr_file,
    ):
        os.pwrite(program_file.fileno(), source.encode(errors="replace"), 0)
        os.pwrite(filter_file.fileno(), _build_seccomp_filter(), 0)
        descriptors = program_file.fileno(), filter_file.fileno()
        try:
            status = subprocess.run(
                _build_command(*descriptors),
                input=stdin.encode(errors="replace"),
                stdout=stdout_file,
                stderr=stderr_file,
                pass_fds=descriptors,
                env={},
                timeout=_WALL_SECONDS,
            ).returncode
        except subprocess.TimeoutExpired:
            return ProgramOutput("", f"it ran for over {_WALL_SECONDS} seconds")
        stdout_file.seek(0)
        stderr_file.seek(max(0, stderr_file.seek(0, os.SEEK_END) - _MAX_ERROR_BYTES))
        stdout, stderr = (file.read().decode(errors="replace") for file in (stdout_file, stderr_file))
    return ProgramOutput(stdout, _describe_failure(status, stderr) if status else None)


def check_sandbox() -> None:
    """Raise `StartupError` unless a program runs in the sandbox."""
    if not shutil.which("bwrap") or platform.machine() not in _SYSTEM_CALLS:
        raise StartupError("code runs only in a sandbox, which needs bubblewrap (bwrap) on x86-64 or Arm64")
    if error := run_program("").error:
        raise StartupError(f"code runs only in a sandbox, and bubblewrap cannot create one here: {error}")


def _build_command(program_descriptor: int, filter_descriptor: int) -> list[str]:
    """The sandbox has the system's libraries and the standard library, read-only, and an empty /tmp."""
    python = Path(sys.executable).resolve()
    directories = {*_SYSTEM_DIRECTORIES, str(Path(sys.base_prefix, "lib")), str(python.parents[1] / "lib")}
    return [
        str(shutil.which("bwrap")),
        *("--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
        *("--die-with-parent", "--new-session", "--seccomp", str(filter_descriptor)),
        *(word for path in [*sorted(directories), str(python)] for word in ("--ro-bind-try", path, path)),
        *(word for path in ("/dev/null", "/dev/urandom") for word in ("--dev-bind", path, path)),
        *("--ro-bind-data", str(program_descriptor), "/program.py"),
        *("--size", str(_FILE_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp", "--remount-ro", "/"),
        *("--setenv", "PYTHONHASHSEED", "0", "--setenv", "PYTHONUTF8", "1"),
        *(str(python), "-S", "-c", _LAUNCHER),
    ]


def _build_seccomp_filter() -> bytes:
    """Return a BPF program that allows threads but no new process, so that the limits cover everything.

    RLIMIT_NPROC cannot do that, since it does not apply to root.
    """
    calls = _SYSTEM_CALLS[platform.machine()]
    load, jump_if_equal, jump_if_set, return_value = 0x20, 0x15, 0x45, 0x06
    allow = (return_value, 0, 0, 0x7FFF0000)
    deny = (return_value, 0, 0, 0x50000 | errno.ENOSYS)  # With this error, glibc retries clone3 as clone.
    instructions = [(load, 0, 0, 4), (jump_if_equal, 1, 0, calls.audit_architecture), deny]
    instructions += [(load, 0, 0, 0), (jump_if_set, 0, 1, _X32_BIT), deny]
    for number in (*calls.denied, _CLONE3, _IO_URING_SETUP):
        instructions += [(jump_if_equal, 0, 1, number), deny]
    instructions += [(jump_if_equal, 0, 3, calls.clone), (load, 0, 0, 16), (jump_if_set, 1, 0, _CLONE_THREAD)]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in [*instructions, deny, allow])


def _describe_failure(status: int, stderr: str) -> str:
    if status == 128 + 9:  # The kernel sends SIGKILL at the hard limit.
        return f"it was killed, at its limit of {CPU_SECONDS} CPU seconds"
    return stderr.strip().rpartition("\n")[2] or f"it exited with status {status}"
