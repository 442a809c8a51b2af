"""Loads a user's kernel, and finds the ops that it is for."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hwbench.core.errors import UsageError
from hwbench.core.op import Op
from hwbench.formats.flashinfer import read_solution
from hwbench.plan.user_ops.op import misfit_as
from hwbench.plan.user_ops.solutions import TakesOutputs, unpacked
from hwbench.plugins.loaded_files import loaded_files
from hwbench.plugins.user_files import UserCode, UserFiles


def load_kernel(files: UserFiles, name: str) -> UserCode:
    if re.search(r"\.(cu|hip):", name):
        raise UsageError(f"{name} needs a grid and a block: `hwbench replay` runs such a file")
    if not name.endswith(".json"):
        return files.load(name, "kernel")
    path = Path(name).expanduser()
    solution = read_solution(path)
    loaded_files().add(path.resolve())
    try:
        kernel = files.load(unpacked(solution), "kernel")
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    if solution.spec.destination_passing_style:
        kernel.function = TakesOutputs(kernel.function)
    return kernel


def ops_implemented(
    name: str, function: Callable[..., Any], candidates: Sequence[Op], chosen: bool
) -> list[str]:
    """Which of these ops a user's kernel is for. `chosen` says that the user named them."""
    fitting = [op.name for op in candidates if not misfit_as(function, op)]
    if not fitting and len(candidates) == 1:
        raise UsageError(f"{name} has the wrong parameters: {misfit_as(function, candidates[0])}")
    if not fitting:
        calls = "; ".join(f"{op.name}({', '.join(op.argument_names)})" for op in candidates)
        raise UsageError(f"the parameters of {name} fit none of these ops: {calls}")
    if len(fitting) > 1 and not chosen:
        named = [op for op in fitting if op in name.rpartition(":")[2]]
        if len(named) != 1:
            raise UsageError(f"{name} could be any of {', '.join(fitting)}: choose with --op")
        return named
    return fitting
