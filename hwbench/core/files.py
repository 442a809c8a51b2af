"""Writing files so that nothing is left half written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hwbench.core.errors import UsageError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def require_writable(path: Path) -> None:
    """Checked before the work whose results it is to hold."""
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write {path}: its folder is missing or read-only")


def replace_file(path: Path, text: str) -> None:
    """Write `path` so that a reader sees either the old contents or all of the new."""
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.write_text(text, encoding="utf-8")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
