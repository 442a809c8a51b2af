"""Lets a user's kernel import as it would alone: from its own folder first, and no other's.

old/kernel.py and new/kernel.py may both import a `helper`. Python would give both the first.
"""

import importlib
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

# The worker stands on these, so a kernel in a file called triton.py or select.py must not hide one.
_SHARED = {"hwbench", "torch", "triton", "numpy", *sys.stdlib_module_names}


class Imports:
    """A `sys.path`, and the modules that were found through the entries that are its own."""

    def __init__(self, folder: Path) -> None:
        self._path = [str(folder), *sys.path]
        self._names: set[str] = set()
        self._modules: dict[str, ModuleType] = {}
        self.missed_a_module = False
        """Whether the code grew its path to hold a module, and got one loaded earlier instead."""
        self._claim([str(folder)])

    @contextmanager
    def in_place(self) -> Iterator[None]:
        outside, hidden = (sys.path[:], sys.dont_write_bytecode), self._take_modules()
        sys.modules.update(self._modules)
        # Cached bytecode misses an edit of the same length within the same second.
        sys.path[:], sys.dont_write_bytecode = self._path, True
        try:
            yield
        finally:
            earlier, self._path = self._path, sys.path[:]
            sys.path[:], sys.dont_write_bytecode = outside
            added = [entry for entry in self._path if entry not in earlier]
            strangers = self._claim(added) if added else set()
            self.missed_a_module |= bool(strangers)
            self._modules = self._take_modules()
            for name in [name for name in self._modules if name.partition(".")[0] in strangers]:
                hidden[name] = self._modules.pop(name)
            sys.modules.update(hidden)

    def forget(self) -> None:
        self._modules, self.missed_a_module = {}, False

    def _take_modules(self) -> dict[str, ModuleType]:
        if not any(name in sys.modules for name in self._names):
            return {}
        own = [name for name in list(sys.modules) if name.partition(".")[0] in self._names]
        return {name: sys.modules.pop(name) for name in own}

    def _claim(self, entries: list[str]) -> set[str]:
        """Own what these entries provide. Gives the names that are loaded from elsewhere."""
        importlib.invalidate_caches()
        folders = {Path(entry).resolve() for entry in entries}
        names = {module.name for module in pkgutil.iter_modules(map(str, folders))}
        # A folder with no __init__.py is a package too.
        names |= {inside.name for folder in folders for inside in folder.glob("*/")}
        for name in names & _SHARED:
            with suppress(ImportError):
                importlib.import_module(name)
        strangers = set()
        for name in filter(str.isidentifier, names - _SHARED - self._names):
            places = _places(PathFinder.find_spec(name, self._path))
            if not any(place.parent in folders for place in places):
                continue
            self._names.add(name)
            if name in sys.modules and _places(sys.modules[name].__spec__)[:1] != places[:1]:
                strangers.add(name)
        return strangers


def _places(spec: importlib.machinery.ModuleSpec | None) -> list[Path]:
    """The module's file, or a package's folders."""
    found = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place).parent.resolve() / Path(place).name for place in found]
