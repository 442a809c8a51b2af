"""Collects the plugins' ops, backends and kernels. A broken plugin costs only itself."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from functools import cache, cached_property
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, TypeVar

import pluggy

from hwbench.core.backend import Backend, Kernel
from hwbench.core.errors import UsageError, describe, unknown
from hwbench.core.op import Op
from hwbench.core.suites import SUITES, suite_cases
from hwbench.plugins import hookspecs

DISTRIBUTION = "hwbench-kernels"
API_VERSION = 1
DISABLED_VARIABLE = "HWBENCH_DISABLE_PLUGINS"
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_Item = TypeVar("_Item")


class Registry:
    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("hwbench")
        self.manager.add_hookspecs(hookspecs)
        self.problems: dict[str, str] = {}
        self._kernels: dict[str, list[Kernel]] = {}
        self._built_in: set[str] = set()
        # Ours go first, so that a stranger who reuses a name is the one turned away.
        found = sorted(
            entry_points(group="hwbench"),
            key=lambda entry: (not entry.dist or entry.dist.name != DISTRIBUTION, entry.name),
        )
        self.names = [entry.name for entry in found]
        self.versions: dict[str, str] = {}
        """Of each distribution, other than ours, from which a plugin was loaded."""
        disabled = list(filter(None, os.environ.get(DISABLED_VARIABLE, "").split(",")))
        for name in disabled:
            if name not in self.names:
                raise unknown("plugin", name, self.names)
        for entry in found:
            if entry.name not in disabled:
                self._register(entry)

    def _register(self, entry: EntryPoint) -> None:
        if self.manager.has_plugin(entry.name):
            self.problems[f"plugin {entry.value}"] = f"the name {entry.name!r} is taken"
            return
        try:
            self.manager.register(entry.load(), entry.name)
            self.manager.check_pending()
        except (Exception, SystemExit) as error:
            self.manager.unregister(name=entry.name)
            self.problems[f"plugin {entry.name}"] = _located(error)
            return
        if entry.dist and entry.dist.name != DISTRIBUTION:
            self.versions[entry.dist.name] = entry.dist.version
        elif entry.dist:
            self._built_in.add(entry.name)

    @cached_property
    def backends(self) -> dict[str, Backend]:
        return self._by_name("hwbench_backends")

    @cached_property
    def ops(self) -> dict[str, Op]:
        self.import_torch()
        return self._by_name("hwbench_ops")

    def backend(self, name: str) -> Backend:
        return self._named("backend", name, self.backends)

    def op(self, name: str) -> Op:
        return self._named("op", name, self.ops)

    def _named(self, kind: str, name: str, found: dict[str, _Item]) -> _Item:
        if name not in found:
            # What is missing may well be what a broken plugin would have brought.
            broken = "".join(f"; {what} is broken: {why}" for what, why in self.problems.items())
            raise UsageError(f"{unknown(kind, name, found)}{broken}")
        return found[name]

    def kernels(self, backend: Backend) -> list[Kernel]:
        """The backend's kernels, lowest priority first."""
        if backend.name not in self._kernels:
            self.import_torch()
            found: dict[tuple[str, str], Kernel] = {}
            for plugin, kernel in self._collect("hwbench_kernels", backend=backend):
                if found.setdefault((kernel.op, kernel.name), kernel) is not kernel:
                    self.problems[plugin] = f"{kernel.op} already has a kernel {kernel.name!r}"
            self._kernels[backend.name] = sorted(found.values(), key=lambda k: k.priority)
        return self._kernels[backend.name]

    def import_torch(self) -> None:
        """Import torch, loading its vendor extensions one by one: any of them may raise."""
        if "torch" in sys.modules or os.environ.get(_AUTOLOAD) == "0":
            return
        os.environ[_AUTOLOAD] = "0"
        try:
            importlib.import_module("torch")
        finally:
            del os.environ[_AUTOLOAD]
        for entry in entry_points(group="torch.backends"):
            try:
                entry.load()()
            except Exception as error:
                self.problems[f"torch extension {entry.name}"] = describe(error)

    def code_paths(self) -> list[Path]:
        """The folder of the host and of each plugin's package, or the file of a lone module."""
        names = {getattr(plugin, "__name__", "") for plugin in self.manager.get_plugins()}
        modules = [sys.modules.get(name.partition(".")[0]) for name in ("hwbench", *names)]
        files = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
        return sorted({file.parent if file.stem == "__init__" else file for file in files})

    def notify(self, result: object) -> None:
        for _ in self._collect("hwbench_result", result=result):
            pass

    def _by_name(self, hook: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for plugin, item in self._collect(hook):
            if found.setdefault(item.name, item) is not item:
                self.problems[plugin] = f"the name {item.name!r} is taken"
        return found

    def _collect(self, hook: str, **offered: object) -> Iterator[tuple[str, Any]]:
        # Calling the hook as a whole would let one plugin's exception hide the others' answers.
        for implementation in getattr(self.manager.hook, hook).get_hookimpls():
            plugin = f"plugin {implementation.plugin_name}"
            arguments = [offered[name] for name in implementation.argnames]
            try:
                items = list(implementation.function(*arguments) or ())
                for item in items:
                    _validate(item, hook)
                    # A test does this for ours, which would cost each process most of a second.
                    if isinstance(item, Op) and implementation.plugin_name not in self._built_in:
                        validate_op(item)
            except Exception as error:
                self.problems[plugin] = _located(error)
                continue
            yield from ((plugin, item) for item in items)


def _located(error: BaseException) -> str:
    """With the plugin's last line that ran, if one did."""
    ours = (str(Path(__file__).parents[1]) + os.sep, str(Path(pluggy.__file__).parent), "<")
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [
        f for f in frames if not f.filename.startswith(ours) and "importlib" not in f.filename
    ]
    return describe(error) + "".join(f" ({f.filename}:{f.lineno})" for f in theirs[-1:])


def _validate(item: Any, hook: str) -> None:
    """So that a plugin's mistake is laid at its door, and not met later in someone's run."""
    kind = {"hwbench_ops": Op, "hwbench_backends": Backend, "hwbench_kernels": Kernel}.get(hook)
    if kind and not (isinstance(item, kind) and isinstance(getattr(item, "name", None), str)):
        raise TypeError(f"{hook} gave {item!r}, which is not a hwbench.{kind.__name__} with a name")


def validate_op(op: Op) -> None:
    """It must be able to describe every case of its suites."""
    for case in (case for suite in SUITES for case in suite_cases(op, suite)):
        op.arguments(case), op.outputs(case)
    if op.random_input not in (None, *op.tensor_shapes):
        raise TypeError(f"{op.name}'s random_input, {op.random_input!r}, is no input")


def require_api(version: int) -> None:
    """Called by a plugin on import, with the API version that it was written for."""
    if version > API_VERSION:
        raise UsageError(
            f"it needs API version {version}, and this hwbench has {API_VERSION}: "
            f"upgrade {DISTRIBUTION}"
        )


@cache
def registry() -> Registry:
    return Registry()
