"""Installs the Ascend compiler into a virtual environment of its own."""

import fcntl
import shutil
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

from hwbench import Unavailable, UsageError
from hwbench_npu.chips import VECTOR_CORES
from hwbench_npu.toolchain import COMPILERS, MARKER, find, folder, toolchain_in
from hwbench_portable.compiler import Toolchain

_PYTHONS = ("3.11", "3.10", "3.9")
_PACKAGES = (
    *(f"{name}=={version}" for name, version in COMPILERS.items()),
    "pybind11==3.0.1",
    # Only for triton-ascend's interpreter, which fails with NumPy 2.4.
    "numpy==2.3.5; python_version >= '3.11'",
)


def install(python: str | None) -> str:
    """What there is to tell the user."""
    home = folder()
    with suppress(Unavailable):
        _require_working(find())
        return f"The Ascend compiler is already installed in {home}"
    try:
        if home.exists() and any(home.iterdir()) and not (home / MARKER).is_file():
            raise UsageError(f"{home} holds other files: name an empty or a new folder")
        python = _suitable(python)
        home.mkdir(parents=True, exist_ok=True)
        with (home / MARKER).open("a", encoding="utf-8") as marker:
            try:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"another process is installing into {home}") from None
            marker.truncate(0)
            _fill(home, python)
            marker.write("\n".join(_PACKAGES) + "\n")
    except OSError as error:
        raise UsageError(f"cannot install into {home}: {error.strerror}") from None
    return f"Installed the Ascend compiler in {home}"


def _fill(home: Path, python: str) -> None:
    for left_over in ("bin", "lib"):
        shutil.rmtree(home / left_over, ignore_errors=True)
    _run("making a virtual environment", python, "-m", "venv", str(home))
    pip = (
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--only-binary=:all:",
        "--disable-pip-version-check",
    )
    _run("pip", str(home / "bin/python"), *pip, *_PACKAGES)
    _require_working(toolchain_in(home))


def _require_working(toolchain: Toolchain) -> None:
    with closing(toolchain.process()) as process:
        process.require_working(next(iter(VECTOR_CORES)))


def _run(step: str, python: str, *arguments: str) -> None:
    if code := subprocess.run([python, "-I", *arguments]).returncode:
        raise UsageError(f"{step} failed with status {code}: mend that, and run this again")


def _suitable(python: str | None) -> str:
    usual = [sys.executable, *(f"python{version}" for version in _PYTHONS)]
    asking = ["-I", "-c", "import sys; print('%d.%d' % sys.version_info[:2])"]
    for candidate in [python] if python else usual:
        with suppress(OSError):
            answer = subprocess.run([candidate, *asking], capture_output=True, text=True)
            if answer.stdout.strip() in _PYTHONS:
                return candidate
    found = f"{python} is not one" if python else "none is on the PATH"
    raise UsageError(
        f"triton-ascend needs a Python from 3.9 to 3.11, and {found}: "
        "install one, and name it with --python"
    )
