"""The files of a user's kernel that travel to a node. They are found without running it."""

import ast
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hwbench.core.errors import UsageError
from hwbench.core.sources import native_sources_under
from hwbench.plan.user_ops.origins import Origin

MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class Bundle:
    """A kernel's files, by their absolute paths on the user's machine."""

    kernel: str
    located: str
    """The kernel's name, with its file's absolute path."""
    files: dict[str, bytes]

    def digests(self) -> dict[str, str]:
        return {path: hashlib.sha256(data).hexdigest() for path, data in self.files.items()}


def source_files(kernel: str) -> list[Path]:
    """Its module, what that imports from beside it, and the native sources beside them.

    Nothing for a module that is installed, and not under the current folder.
    """
    if kernel.endswith(".json"):
        return list(filter(Path.is_file, [Path(kernel).expanduser().resolve()]))
    if file := _file_of(kernel):
        root, waiting = file.parent, [file] if file.is_file() else []
    else:
        root = Path.cwd()
        waiting = list(_module_files(root, kernel.rpartition(":")[0]))
    found: set[Path] = set()
    while waiting:
        if (path := waiting.pop()) not in found:
            found.add(path)
            waiting += _imported_files(path, root)
    return sorted(found.union(*map(native_sources_under, {path.parent for path in found})))


def bundle(kernel: str | Origin) -> Bundle:
    if isinstance(kernel, Origin):
        code = [path for function in kernel.code() for path in source_files(function)]
        named = next(iter(kernel.options().values()))[0]
        return Bundle("", "", _contents([*code, *kernel.data()], named))
    paths, file = source_files(kernel), _file_of(kernel)
    if file and not paths:
        raise UsageError(f"unknown kernel file {_source_of(kernel)!r}")
    located = f"{file}{kernel.removeprefix(_source_of(kernel))}" if file else kernel
    return Bundle(kernel, located, _contents(paths, kernel))


def _contents(paths: list[Path], owner: str) -> dict[str, bytes]:
    if sum(path.stat().st_size for path in paths) > MOST_BYTES:
        raise UsageError(f"{owner} has over {MOST_BYTES >> 20} MiB of sources: install it instead")
    return {os.path.normpath(path.absolute()): _read(path) for path in paths}


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _source_of(kernel: str) -> str:
    return kernel if kernel.endswith(".json") else kernel.rpartition(":")[0]


def _file_of(kernel: str) -> Path | None:
    source = _source_of(kernel)
    is_file = source.endswith((".py", ".json")) or "/" in source
    return Path(source).expanduser().resolve() if is_file else None


def _imported_files(path: Path, root: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(_read(path))
    except (SyntaxError, ValueError):
        # Importing it will say what is wrong.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(root, alias.name)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(path.parents):
            base = path.parents[node.level - 1] if node.level else root
            for alias in node.names:
                yield from _module_files(base, f"{node.module or ''}.{alias.name}")


def _module_files(folder: Path, dotted_name: str) -> Iterator[Path]:
    for part in filter(None, dotted_name.split(".")):
        candidates = (folder / f"{part}.py", folder / part / "__init__.py")
        yield from (path for path in candidates if path.is_file())
        folder /= part
