"""Where captures lie. Each gets a new folder, and no path leads out of one."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePath

from hwbench.core.errors import UsageError
from hwbench.results.records import BAD_STATUSES, Report, Result

MANIFEST = "capture.yaml"


def prepare_root(root: Path) -> None:
    """Checked before the run whose failures it is to hold."""
    try:
        str(root).encode()
        root.mkdir(parents=True, exist_ok=True)
    except UnicodeEncodeError:
        raise UsageError(f"cannot capture in {root}: its name is not UTF-8") from None
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"cannot capture in {root}: {cause}") from None
    if not os.access(root, os.W_OK | os.X_OK):
        raise UsageError(f"cannot capture in {root}: it is read-only")


def without_uncaptured(earlier: Report) -> Report:
    """For a run that carries on: a failure that has no capture is to be run again."""
    results = [
        result
        for result in earlier.results
        if result.status not in BAD_STATUSES or (result.diagnosis and result.diagnosis.capture)
    ]
    return earlier.model_copy(update={"results": results})


@contextmanager
def new_folder(root: Path, result: Result) -> Iterator[Path]:
    """One that did not exist, whoever else writes here. It is removed if the block fails."""
    kernel = result.kernel.rpartition(":")[2]
    name = "-".join(re.findall(r"[\w=.]+", f"{result.case[:160]} {kernel[:60]}", re.ASCII))
    try:
        for number in count(1):
            folder = root / (name if number == 1 else f"{name}-{number}")
            with suppress(FileExistsError):
                folder.mkdir()
                break
    except OSError as error:
        raise UsageError(f"cannot write in {root}: {error.strerror}") from None
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def captures_in(root: Path) -> list[Path]:
    """The folder itself if it has a manifest, else those of its folders that have."""
    try:
        if os.path.lexists(root / MANIFEST):
            return [root]
        if root.name == MANIFEST and root.is_file():
            return [root.parent]
        entries = sorted(root.iterdir())
    except OSError as error:
        raise UsageError(f"cannot read the folder {root}: {error.strerror}") from None
    if found := [entry for entry in entries if os.path.lexists(entry / MANIFEST)]:
        return [_confined(root, entry.name) for entry in found]
    similar = [entry.name for entry in entries if re.search(r"(?i)\.ya?ml", entry.name)]
    hint = f": is {similar[0]} meant to be it?" if similar else ""
    raise UsageError(f"{root} has no {MANIFEST}, and no folder with one{hint}")


def file_in(folder: Path, name: str) -> Path:
    path = _confined(folder, name)
    try:
        if not path.is_file():
            raise UsageError(f"{path} is {'not a regular file' if path.exists() else 'missing'}")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    return path


def _confined(folder: Path, name: str) -> Path:
    if not name.isprintable():
        raise UsageError(f"{name!r} is not a file's name")
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise UsageError(f"{name} leads outside {folder}: give a relative path with no `..`")
    # Not `resolve`, which raises on a loop of links in some releases of Python.
    if not Path(os.path.realpath(folder / name)).is_relative_to(os.path.realpath(folder)):
        raise UsageError(f"{name} is a link that leads outside {folder}: copy it in")
    return folder / name
