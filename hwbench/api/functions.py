"""The Python interface. Imports are late, so that `import hwbench` does not load torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from hwbench.api.interface import OpenBackend
from hwbench.api.watching import files_given_to_pytest
from hwbench.core.errors import UsageError
from hwbench.core.lists import flattened, substituted
from hwbench.core.op import Op
from hwbench.core.settings import DEFAULT_TIMEOUT_S, Settings, Tolerance
from hwbench.plugins.opening import named_backend, place
from hwbench.plugins.registry import registry

if TYPE_CHECKING:
    from rich.text import Text
    from torch import Tensor

    from hwbench.results.records import Report

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def run(
    *,
    backend: str | None = None,
    mode: str = "device",
    target: str | None = None,
    device: int | str | Sequence[int] | None = None,
    op: str | Sequence[str] = (),
    case: str | Sequence[str] = (),
    suite: str | Sequence[str] = (),
    gguf: str | Sequence[str] = (),
    reference: str | None = None,
    inputs: str | None = None,
    problem: str | os.PathLike[str] | Sequence[str] = (),
    size: Mapping[str, int] | Sequence[str] = (),
    kernel: str | os.PathLike[str] | Sequence[str] = (),
    known_failures: Files = (),
    tf32: bool = False,
    test: str = "all",
    cache: str = "cold",
    bitwise: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT_S,
    replicate: bool = False,
    jobs: int | None = None,
    ray: str | None = None,
    accelerator_type: str | Sequence[str] = (),
    resume: bool = False,
    capture: str | os.PathLike[str] | None = None,
    json: str | os.PathLike[str] | None = None,
    html: str | os.PathLike[str] | None = None,
    markdown: str | os.PathLike[str] | None = None,
    csv: str | os.PathLike[str] | None = None,
    junit: str | os.PathLike[str] | None = None,
    trace: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int, str], None] = lambda *_: None,
) -> Report:
    """Do what `hwbench run` does with the same options. Raises `UsageError` for bad ones.

    `progress` is told how many cases are done, how many there are, and the id of the next.
    """
    from hwbench.plan.catalogue import OwnOps, read_sizes
    from hwbench.plan.selection import Selection, listed
    from hwbench.report.outputs import Outputs
    from hwbench.runner.outputs import RunOutputs
    from hwbench.runner.placement import placed
    from hwbench.runner.protocol import execute

    files = Outputs.given(
        json=json, html=html, markdown=markdown, csv=csv, junit=junit, trace=trace
    )
    captures = None if capture is None else Path(capture).expanduser()
    outputs = RunOutputs(files, resume, captures)
    with outputs.claimed():
        settings = Settings(
            backend,
            mode,
            target,
            test=test,
            cache=cache,
            seed=seed,
            timeout=timeout,
            tolerance=Tolerance.given(rtol, atol),
            bitwise=bitwise,
            capture=captures,
        )
        placement = placed(settings, device, replicate, jobs, ray, accelerator_type)
        named_backend(settings)
        own = OwnOps(reference, inputs, listed(problem), read_sizes(size), settings)
        known = listed(known_failures)
        select = partial(
            Selection, op, case, suite, listed(kernel), gguf, bitwise, own, tf32, known
        )
        return execute(settings, placement, select, outputs, progress)


def check(
    op: str | Op | Callable[..., Any],
    function: Callable[..., Any],
    *,
    inputs: Callable[..., Any] | None = None,
    backend: str | OpenBackend | None = None,
    mode: str | None = None,
    target: str | None = None,
    device: int | None = None,
    case: str | Sequence[str] = (),
    suite: str | Sequence[str] = (),
    known_failures: Files = (),
    rtol: float | None = None,
    atol: float | None = None,
    tf32: bool = False,
    seed: int = 0,
    shrink: bool = True,
) -> Report:
    """Raise `AssertionError`, with the diagnosis, unless `function` implements `op`.

    That is an op, its name, or a PyTorch function whose arguments `inputs` makes.

    It tries `smoke` and `edge` by default, and times nothing. The function runs in this process, so
    it may be any callable and a debugger can stop in it; a hard crash or a hang is not contained.
    """
    __tracebackhide__ = True
    from hwbench.api.checking import check_function
    from hwbench.plan.selection import Selection, listed

    if backend is None or isinstance(backend, str):
        where = place(backend, mode, target, device)
    else:
        where = backend._settings
    settings = replace(where, test="precision", seed=seed, tolerance=Tolerance.given(rtol, atol))
    if callable(op) != (inputs is not None):
        raise UsageError("a reference function and inputs=, which makes its arguments, go together")
    if callable(op) and inputs is not None:
        op = Op.from_function(op, inputs)
    known = [*listed(known_failures), *files_given_to_pytest()]
    selection = Selection(cast(str | Op, op), case, suite, tf32=tf32, known_failures=known)
    return check_function(function, selection, settings, shrink)


def as_made(tensor: Tensor) -> Tensor:
    """For an input maker: no edge case changes this tensor's values. It gives the same tensor."""
    from hwbench.plan.user_ops.values import KEPT

    setattr(tensor, KEPT, True)
    return tensor


def reference(op: str, /, **arguments: Any) -> Any:
    """The op's output in float64, or a tuple of its outputs if it has several."""
    definition = registry().op(op)
    if set(arguments) != set(definition.argument_names):
        raise UsageError(
            f"{op} takes {', '.join(definition.argument_names)}, not {', '.join(arguments)}"
        )
    from torch import Tensor

    wide = {
        name: value.double()
        for name, value in flattened(arguments).items()
        if isinstance(value, Tensor) and value.is_floating_point()
        # Rounding to the FP8 of a tensor that it writes is part of an op's definition.
        if value.itemsize > 1 or name not in definition.output_names
    }
    return definition.reference(**substituted(arguments, wide))


def open_backend(
    name: str | None = None,
    *,
    mode: str | None = None,
    target: str | None = None,
    device: int | None = None,
    kernel: str | None = None,
) -> OpenBackend:
    """Open a device in this process. `.ops.NAME(...)` then calls its preferred kernel, or the one
    that is named."""
    return OpenBackend(place(name, mode, target, device), kernel)


def conformance(
    *,
    backend: str | None = None,
    mode: str | None = None,
    target: str | None = None,
    op: str | Op | Sequence[str | Op] = (),
    suite: str | Sequence[str] = ("smoke", "edge"),
    kernel: str | Sequence[str] = (),
    known_failures: Files = (),
    tf32: bool = False,
) -> Callable[..., None]:
    """A pytest test for each kernel on each case: `test_all = hwbench.conformance(backend="x")`."""
    from hwbench.api.conforming import Suite, conformance_test
    from hwbench.plan.selection import Selection, listed

    selection = Selection(op, (), suite, kernel, tf32=tf32, known_failures=listed(known_failures))
    return conformance_test(Suite(backend, mode or (target and "sim"), target, selection))


def import_torch() -> None:
    """Import torch in a way that survives a vendor's broken extension, which `doctor` names."""
    registry().import_torch()


def print_line(text: str, style: str = "") -> None:
    """Print as hwbench's commands do: control characters are shown, and markup is not obeyed."""
    from hwbench.report.terminal.output import line

    line(text, style)


def print_table(headers: Iterable[str], rows: Iterable[Iterable[str | Text]]) -> None:
    """A table, as safe as `print_line`. A cell that is a rich `Text` keeps its style."""
    from hwbench.report.terminal.output import table

    table(headers, rows)


def record(path: str | os.PathLike[str] = "suite.yaml") -> AbstractContextManager[None]:
    """Watch the PyTorch code in the `with` block, and write the suite of the shapes it used."""
    registry().import_torch()
    from hwbench.api.recording import recording

    return recording(Path(path))
