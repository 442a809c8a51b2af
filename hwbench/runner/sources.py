"""The files that a user's kernel is made of, found without running it."""

import ast
import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hwbench.core.errors import UsageError

MOST_BYTES = 64 << 20
# A Python file may hand any of these to a compiler, and they include one another.
_NATIVE = {".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".hip", ".cl", ".ptx"}


@dataclass(frozen=True)
class Bundle:
    """A kernel's files, by their absolute paths on the user's machine."""

    kernel: str
    located: str
    """The kernel's name, with its file's absolute path."""
    files: dict[str, bytes]


def source_files(kernel: str) -> list[Path]:
    """Its module, what that imports from beside it, and the native sources beside them.

    Nothing for a module that is installed, and not under the current folder.
    """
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
    beside = (path for folder in {path.parent for path in found} for path in folder.iterdir())
    return sorted(found.union(p for p in beside if p.suffix in _NATIVE and p.is_file()))


def digests(kernels: Iterable[str]) -> dict[str, str]:
    return {
        os.path.relpath(path): hashlib.sha256(_read(path)).hexdigest()
        for kernel in kernels
        for path in source_files(kernel)
    }


def bundle(kernel: str) -> Bundle:
    paths, file = source_files(kernel), _file_of(kernel)
    if file and not paths:
        raise UsageError(f"unknown kernel file {kernel.rpartition(':')[0]!r}")
    if sum(path.stat().st_size for path in paths) > MOST_BYTES:
        raise UsageError(f"{kernel} has over {MOST_BYTES >> 20} MiB of sources: install it instead")
    located = f"{file}:{kernel.rpartition(':')[2]}" if file else kernel
    return Bundle(kernel, located, {str(path): _read(path) for path in paths})


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _file_of(kernel: str) -> Path | None:
    source = kernel.rpartition(":")[0]
    return Path(source).expanduser().resolve() if source.endswith(".py") or "/" in source else None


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
