"""Writing files so that nothing is left half written."""

import fcntl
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
    # By its mode, which root's rights would override.
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise UsageError(f"cannot write {path}: it is read-only")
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


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Keeps any other run from writing `path`. It ends with this process, however that ends."""
    lock = path.resolve().with_name(f".{path.resolve().name}.lock")
    with writing(path):
        file = lock.open("a")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The run that held it may have removed it between our opening and our locking.
            ours = os.path.samestat(os.fstat(file.fileno()), lock.stat())
        except (BlockingIOError, FileNotFoundError):
            ours = False
        except OSError:
            # Some clusters' file systems have no locks.
            ours = True
        if not ours:
            raise UsageError(f"another run is writing {path}: wait for it, or name another file")
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)
