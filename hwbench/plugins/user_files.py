"""Imports the files and modules that hold a user's kernels and references."""

import hashlib
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from hwbench.core.errors import UsageError, describe, unknown
from hwbench.core.global_state import GlobalState
from hwbench.core.patches import Patches
from hwbench.core.phases import innermost, module_of
from hwbench.plugins.imports import Imports
from hwbench.plugins.loaded_files import loaded_files

Emulate = Callable[[], AbstractContextManager[object]]


@contextmanager
def _in_place(imports: Imports, state: GlobalState, patches: Patches) -> Iterator[None]:
    with imports.in_place(), loaded_files().watching(), state.in_place(), patches.in_place():
        yield


class UserCode:
    """The function named by FILE.py:FUNCTION or MODULE:FUNCTION, with the world that it made."""

    function: Callable[..., Any]

    def __init__(self, source: "UserSource", attribute: str) -> None:
        self._imports, self._state = source.imports, GlobalState(source.torch_device)
        self._state.changes = dict(source.state.changes)
        self._patches = Patches(source.patches.bound)
        self.function = source.function(attribute)

    @contextmanager
    def scope(self) -> Iterator[None]:
        with _in_place(self._imports, self._state, self._patches):
            yield

    def scoped(self) -> Callable[..., Any]:
        """The function, for a caller that is in another file's world."""
        return self.scope()(self.function)


class UserSource:
    """An imported file or module."""

    def __init__(self, name: str, path: Path | None, imports: Imports, files: "UserFiles") -> None:
        self.name, self.imports, self.torch_device = name, imports, files.torch_device
        self.state, self.patches = GlobalState(files.torch_device), Patches({})
        self._emulate = files.emulate
        try:
            self._module = self._imported(path)
        finally:
            if imports.missed_a_module:
                imports.forget()
                self._module = self._imported(path)

    def function(self, attribute: str) -> Callable[..., Any]:
        if callable(function := getattr(self._module, attribute, None)):
            return function
        defined = [
            name
            for name, value in vars(self._module).items()
            if inspect.isfunction(value) and value.__module__ == self._module.__name__
        ]
        raise unknown(f"function in {self.name}", attribute, defined)

    def _imported(self, path: Path | None) -> ModuleType:
        try:
            with _in_place(self.imports, self.state, self.patches), self._emulate():
                return _import_file(path) if path else importlib.import_module(self.name)
        except (Exception, SystemExit) as error:
            wants_a_gpu = module_of(innermost(error)) == "triton.runtime.driver"
            hint = ". It asks for a GPU when imported" * wants_a_gpu
            raise UsageError(f"{self.name} does not import: {describe(error)}{hint}") from None


class UserFiles:
    """Each file is imported once, even if it holds both a reference and a kernel."""

    def __init__(self, torch_device: str, emulate: Emulate = nullcontext) -> None:
        """`emulate` is the device's."""
        self.torch_device, self.emulate = torch_device, emulate
        self.root = Path("/")
        """Where the files were copied to, if they are from another machine."""
        self._imports: dict[Path, Imports] = {}
        self._sources: dict[Path | str, UserSource] = {}

    def located(self, path: Path) -> Path:
        is_copy = path.is_absolute() and not path.is_relative_to(self.root)
        return self.root.joinpath(*path.parts[1:]) if is_copy else path

    def load(self, name: str, role: str) -> UserCode:
        """`role` is what messages call it."""
        return UserCode(self.source_of(name, role), name.rpartition(":")[2])

    def source_of(self, function: str, role: str) -> UserSource:
        name, _, attribute = function.rpartition(":")
        if not name or not attribute:
            raise UsageError(
                f"name the {role} as FILE.py:FUNCTION or MODULE:FUNCTION, not {function!r}"
            )
        path = None
        if name.endswith(".py") or "/" in name:
            given = Path(name).expanduser()
            given = given if role == "kernel" else self.located(given)
            if not given.is_file():
                raise unknown(
                    f"{role} file", name, sorted(map(str, given.parent.glob("*.py")))[:20]
                )
            path = given.resolve()
        if (path or name) not in self._sources:
            folder = path.parent if path else Path.cwd()
            if folder not in self._imports:
                self._imports[folder] = Imports(folder)
            operators = dict(torch._library.custom_ops.OPDEFS)
            source = UserSource(name, path, self._imports[folder], self)
            if self._sources:
                _require_unchanged(operators, name)
            self._sources[path or name] = source
        return self._sources[path or name]


def _require_unchanged(operators: dict[str, Any], source: str) -> None:
    """torch lets a second `custom_op` replace the first, so both kernels would run the second."""
    for name, definition in operators.items():
        if torch._library.custom_ops.OPDEFS.get(name) is not definition:
            raise UsageError(
                f"{source} defines the operator {name} again, and one process cannot hold both: "
                "give one of them another namespace"
            )


def _import_file(path: Path) -> ModuleType:
    # The file may be called anything, even torch.py, so its module gets a name of its own.
    name = f"hwbench_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module = module_from_spec(spec)
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    return module
