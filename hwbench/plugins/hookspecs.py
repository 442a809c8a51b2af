"""The hooks that a plugin in the `hwbench` entry-point group may implement.

A plugin's module is imported by every command, so it should import vendor libraries only inside
the functions that need them. The first three hooks run in both the parent and the worker process.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from hwbench.core.backend import Backend, Kernel
    from hwbench.core.op import Op
    from hwbench.results.records import Result

hookspec = pluggy.HookspecMarker("hwbench")
hookimpl = pluggy.HookimplMarker("hwbench")


@hookspec
def hwbench_ops() -> Iterable[Op]:
    """The ops that this plugin defines. Their names must be new."""
    raise NotImplementedError


@hookspec
def hwbench_backends() -> Iterable[Backend]:
    """The backends that this plugin defines. It must not import torch or touch a device."""
    raise NotImplementedError


@hookspec
def hwbench_kernels(backend: Backend) -> Iterable[Kernel]:
    """The kernels that this plugin offers on `backend`, whether or not a device is present."""
    raise NotImplementedError


@hookspec
def hwbench_result(result: Result) -> None:
    """Called in the parent process with each finished result, which it must not change."""
