"""Lets each user's kernel import the modules that lie beside it, and no other kernel's.

old/kernel.py and new/kernel.py may both import a `helper`. Python would give both the first.
"""

import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import ClassVar


class Neighbours:
    _active: ClassVar["Neighbours | None"] = None

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._put_aside: dict[str, ModuleType] = {}
        self._loaded_before: set[str] = set()

    def activate(self) -> None:
        if Neighbours._active is self:
            return
        if Neighbours._active:
            Neighbours._active._deactivate()
        Neighbours._active = self
        self._loaded_before = set(sys.modules)
        sys.modules.update(self._put_aside)
        # Behind the libraries, which a file here must not hide, but ahead of the working folder.
        working = [at for at, entry in enumerate(sys.path) if entry in ("", str(Path.cwd()))]
        sys.path.insert(min(working, default=len(sys.path)), str(self._folder))

    def _deactivate(self) -> None:
        if str(self._folder) in sys.path:
            sys.path.remove(str(self._folder))
        fresh = sys.modules.keys() - self._loaded_before
        own = {name for name in fresh if "." not in name and self._holds(sys.modules[name])}
        self._put_aside = {n: sys.modules.pop(n) for n in fresh if n.partition(".")[0] in own}

    def _holds(self, module: ModuleType) -> bool:
        spec = getattr(module, "__spec__", None)
        places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
        return any(Path(place).parent == self._folder for place in places)


@cache
def neighbours_in(folder: Path) -> Neighbours:
    return Neighbours(folder)
