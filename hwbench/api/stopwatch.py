"""Times any function. Imports are late, so that `import hwbench` does not load torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from hwbench.api.interface import OpenBackend
from hwbench.core.errors import UsageError

if TYPE_CHECKING:
    from hwbench.results.records import Timing


def time(
    function: Callable[..., Any],
    /,
    *arguments: Any,
    prepare: Callable[[], object] | None = None,
    cache: str = "cold",
    backend: str | OpenBackend | None = None,
) -> Timing:
    """The device time of `function(*arguments)`. It prints as one line, with each launch's share.

    Nothing is checked. Tensors among the arguments that it changes are put back after each call.
    `prepare` is called before each call, and is not timed.
    """
    before = {"": prepare} if prepare else {}
    sides = time_in_turns({"": function}, *arguments, prepare=before, cache=cache, backend=backend)
    return sides[""]


def time_in_turns(
    functions: Mapping[str, Callable[..., Any]],
    /,
    *arguments: Any,
    prepare: Mapping[str, Callable[[], object]] | None = None,
    cache: str = "cold",
    backend: str | OpenBackend | None = None,
) -> dict[str, Timing]:
    """`time` for several functions, by name. They take turns, so that drift touches all alike."""
    from hwbench.plugins.registry import registry

    registry().import_torch()
    from hwbench.timing.functions import time_functions

    if not isinstance(functions, Mapping) or not functions:
        raise UsageError('give the functions by name, as in {"old": f, "new": g}')
    for function in (*functions.values(), *(prepare or {}).values()):
        if not callable(function):
            raise UsageError(
                f"a {type(function).__name__} cannot be timed: write time(f, x), not time(f(x))"
            )
    if strangers := (prepare or {}).keys() - functions.keys():
        raise UsageError(f"`prepare` names no function: {', '.join(sorted(strangers))}")
    where = backend._settings if isinstance(backend, OpenBackend) else backend
    return time_functions(functions, arguments, prepare or {}, cache, where)
