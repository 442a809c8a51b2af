"""The source files that a kernel is made of, and whether one has changed."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

PACKAGE_FOLDERS = frozenset(["site-packages", "dist-packages"])
NATIVE_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".hip", ".cl", ".ptx")
_CODE_SUFFIXES = (".py", ".so", *NATIVE_SUFFIXES)
_INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"\0]+)"', re.MULTILINE)
# Where projects keep them. Any folder would bring in the whole of a home folder.
_NATIVE_FOLDERS = ("csrc", "src", "include", "kernels", "cuda", "hip", "cpp", "native", "ops")


def digest(path: Path) -> str | None:
    """The SHA-256 of a file, or of the sizes and times of a package's code. None if it is gone."""
    try:
        if not path.is_dir():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        stamps = [(str(file), file.stat().st_size, file.stat().st_mtime) for file in _code_in(path)]
    except OSError:
        return None
    return hashlib.sha256(ascii(sorted(stamps)).encode()).hexdigest()


def native_sources_under(folder: Path) -> list[Path]:
    """A Python file there may hand any of these to a compiler, and they include one another."""
    found = [*folder.glob("*"), *(p for name in _NATIVE_FOLDERS for p in _code_in(folder / name))]
    return [path for path in found if path.suffix in NATIVE_SUFFIXES and path.is_file()]


def included_by(source: Path) -> list[Path]:
    names = _INCLUDE.findall(source.read_bytes()) if source.suffix in NATIVE_SUFFIXES else []
    paths = ((source.parent / os.fsdecode(name)).resolve() for name in names)
    return [path for path in paths if path.is_file()]


def _code_in(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in names if name.endswith(_CODE_SUFFIXES))
