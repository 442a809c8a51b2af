"""Loads a user's kernel, and works out from its signature how it is to be called."""

import hashlib
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from hwbench.errors import UsageError, describe, unknown
from hwbench.neighbours import neighbours_in
from hwbench.op import Op
from hwbench.plugins import registry


def is_user_kernel(name: str) -> bool:
    return ":" in name or name.endswith(".py")


@cache
def load_user_kernel(name: str) -> Callable[..., Any]:
    """The function named by FILE.py:FUNCTION or MODULE:FUNCTION."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise UsageError(f"name the kernel as FILE.py:FUNCTION or MODULE:FUNCTION, not {name!r}")
    if re.search(r"\.(cu|hip):", name):
        raise UsageError(f"{name} needs a grid and a block: `hwbench replay` runs such a file")
    is_file = source.endswith(".py") or "/" in source
    path = Path(source).expanduser()
    if is_file and not path.is_file():
        raise unknown("kernel file", source, sorted(map(str, path.parent.glob("*.py")))[:20])
    neighbours = neighbours_in(path.resolve().parent if is_file else Path.cwd())
    neighbours.activate()
    try:
        module = _import_file(path.resolve()) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        hint = ". It asks for a GPU when imported" if "active driver" in str(error) else ""
        raise UsageError(f"{source} does not import: {describe(error)}{hint}") from None
    function = getattr(module, attribute, None)
    if not callable(function):
        defined = [
            name
            for name, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        raise unknown(f"function in {source}", attribute, defined)

    @wraps(function, updated=())
    def among_its_neighbours(**arguments: Any) -> Any:
        neighbours.activate()
        return function(**arguments)

    return among_its_neighbours


@cache
def _import_file(path: Path) -> ModuleType:
    # The file may be called anything, even torch.py, so its module gets a name of its own.
    name = f"hwbench_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module = module_from_spec(spec)
    # From source: cached bytecode misses an edit of the same length within the same second.
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    return module


def fills_outputs(function: Callable[..., Any], op: Op) -> bool:
    """Whether the function names outputs as parameters, and so receives them allocated."""
    parameters = _signature(function).parameters
    return any(name in parameters for name in op.output_names if name not in op.argument_names)


def misfit(function: Callable[..., Any], op: Op) -> str | None:
    """Why the function cannot be called as this op, if it cannot."""
    names = op.argument_names + (op.output_names if fills_outputs(function, op) else [])
    try:
        _signature(function).bind(**dict.fromkeys(names))
    except TypeError as error:
        return (
            f"{op.name} calls it with the keywords {', '.join(op.argument_names)}, "
            f"and with {', '.join(op.output_names)} to fill if it names them ({error})"
        )
    return None


def ops_implemented(name: str, op_names: Sequence[str], chosen: bool) -> list[str]:
    """Which of these ops a user's kernel is for. `chosen` says that the user named them."""
    candidates = [registry().op(op) for op in op_names]
    function = load_user_kernel(name)
    fitting = [op.name for op in candidates if not misfit(function, op)]
    if not fitting and len(candidates) == 1:
        raise UsageError(f"{name} has the wrong parameters: {misfit(function, candidates[0])}")
    if not fitting:
        calls = "; ".join(f"{op.name}({', '.join(op.argument_names)})" for op in candidates)
        raise UsageError(f"the parameters of {name} fit none of these ops: {calls}")
    if len(fitting) > 1 and not chosen:
        named = [op for op in fitting if op in name.rpartition(":")[2]]
        if len(named) != 1:
            raise UsageError(f"{name} could be any of {', '.join(fitting)}: choose with --op")
        return named
    return fitting


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:
        # A compiled extension's function has none, so the call itself has to tell.
        return inspect.signature(lambda **_: None)
