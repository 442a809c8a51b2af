"""Notes the files that users' kernels really load, so that an edit to any of them is seen."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from hwbench.core.sources import (
    NATIVE_SUFFIXES,
    PACKAGE_FOLDERS,
    digest,
    included_by,
    native_sources_under,
)

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/run", "/usr/lib", "/usr/share", sys.prefix)


class LoadedFiles:
    def __init__(self) -> None:
        self._touched: list[tuple[Path, bool]] = []
        """Each with whether it was written."""
        self._written: set[Path] = set()
        self._own_folders: set[Path] = set()
        self._known: set[Path] = set()
        self._fresh: dict[str, str] = {}
        self._watching = self._hooked = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self._hooked:
            sys.addaudithook(self._audit)
        before, was_watching = set(sys.modules), self._watching
        self._watching = self._hooked = True
        try:
            yield
        finally:
            self._watching = False
            for name in sys.modules.keys() - before:
                if isinstance(file := vars(sys.modules[name] or sys).get("__file__"), str):
                    self._add_module(Path(file).resolve())
            self._add_touched()
            self._watching = was_watching

    def take_fresh(self) -> dict[str, str]:
        """The digest of each file, or installed package, that was loaded since the last time."""
        fresh, self._fresh = self._fresh, {}
        return fresh

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._watching:
            return
        if event == "open":
            named, written = [arguments[0]], bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
        elif event == "ctypes.dlopen":
            named, written = [arguments[0]], False
        elif event == "subprocess.Popen" and isinstance(arguments[1], list):
            # A compiler's inputs. Its outputs have other suffixes.
            named = [word for word in arguments[1] if str(word).endswith(NATIVE_SUFFIXES)]
            written = False
        else:
            return
        for name in named:
            if isinstance(name, str | os.PathLike):
                # Now, since the kernel may be about to change its working folder.
                with suppress(OSError, TypeError):
                    self._touched.append((Path(name).absolute(), written))

    def _add_module(self, file: Path) -> None:
        if package := _installed_package(file):
            self.add(package)
        elif not file.is_relative_to(_STANDARD_LIBRARY):
            self.add(file)
            if file.parent not in self._own_folders:
                self._own_folders.add(file.parent)
                # A compiler reads these out of our sight.
                for native in native_sources_under(file.parent):
                    self.add(native)

    def _add_touched(self) -> None:
        touched, self._touched = dict.fromkeys(self._touched), []
        self._written.update(path for path, written in touched if written)
        for path in (path for path, _ in touched if path not in self._written):
            # Hidden folders hold caches, which come and go.
            above = self._own_folders.intersection(path.parents)
            is_own = any(not _is_cache(path.relative_to(folder)) for folder in above)
            if (
                (is_own or not _is_the_machines(path))
                and not _is_a_library(path)
                and path.is_file()
            ):
                self.add(path.resolve())

    def add(self, path: Path) -> None:
        if path not in self._known and (found := digest(path)):
            self._known.add(path)
            self._fresh[str(path)] = found
            for header in included_by(path):
                self.add(header)


@cache
def loaded_files() -> LoadedFiles:
    """One for the process, since an audit hook cannot be removed."""
    return LoadedFiles()


def _installed_package(file: Path) -> Path | None:
    return next((p for p in (file, *file.parents) if p.parent.name in PACKAGE_FOLDERS), None)


def _is_a_library(path: Path) -> bool:
    return bool(_installed_package(path)) or path.is_relative_to(_STANDARD_LIBRARY)


def _is_the_machines(path: Path) -> bool:
    caches = (
        v for name, v in os.environ.items() if v and name.endswith(("CACHE_DIR", "CACHE_HOME"))
    )
    return _is_cache(path) or any(map(path.is_relative_to, (*_SYSTEM_FOLDERS, *caches)))


def _is_cache(path: Path) -> bool:
    folders = path.parts[:-1]
    return any(n.startswith((".", "__pycache__", "torchinductor_")) and n != ".." for n in folders)
