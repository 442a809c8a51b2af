"""Collects the plugins' ops, backends and kernels. A broken plugin costs only itself."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterator
from functools import cache, cached_property
from importlib.metadata import entry_points
from typing import Any

import pluggy

from hwbench import hookspecs
from hwbench.backend import Backend, Kernel
from hwbench.errors import describe, unknown
from hwbench.op import Op

DISTRIBUTION = "hwbench-kernels"
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


class Registry:
    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("hwbench")
        self.manager.add_hookspecs(hookspecs)
        self.problems: dict[str, str] = {}
        self._kernels: dict[str, list[Kernel]] = {}
        # Ours go first, so that a stranger who reuses a name is the one turned away.
        found = sorted(
            entry_points(group="hwbench"),
            key=lambda entry: (not entry.dist or entry.dist.name != DISTRIBUTION, entry.name),
        )
        for entry in found:
            try:
                self.manager.register(entry.load(), entry.name)
            except Exception as error:
                self.problems[f"plugin {entry.name}"] = describe(error)

    @cached_property
    def backends(self) -> dict[str, Backend]:
        return self._by_name("hwbench_backends")

    @cached_property
    def ops(self) -> dict[str, Op]:
        self.import_torch()
        return self._by_name("hwbench_ops")

    def backend(self, name: str) -> Backend:
        if name not in self.backends:
            raise unknown("backend", name, self.backends)
        return self.backends[name]

    def op(self, name: str) -> Op:
        if name not in self.ops:
            raise unknown("op", name, self.ops)
        return self.ops[name]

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
            except Exception as error:
                self.problems[plugin] = describe(error)
                continue
            yield from ((plugin, item) for item in items)


@cache
def registry() -> Registry:
    return Registry()
