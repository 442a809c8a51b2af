"""Loads a user's kernel, and finds the ops that it is for."""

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

from hwbench.core.errors import UsageError, describe, unknown
from hwbench.core.signature import misfit
from hwbench.plugins.registry import registry
from hwbench.worker.neighbours import neighbours_in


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
