"""A kernel's statement of the inputs that it uses as scratch space."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from hwbench.core.errors import UsageError

P = ParamSpec("P")
R = TypeVar("R")


def overwrites(*names: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Lets a kernel change these inputs. `grad_y` is the incoming gradient of the output `y`."""
    if not all(isinstance(name, str) for name in names):
        raise UsageError('overwrites takes the names of inputs, as in @overwrites("grad_y")')

    def declared(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function, updated=())
        def kernel(*positional: P.args, **keywords: P.kwargs) -> R:
            return function(*positional, **keywords)

        vars(kernel)["hwbench_overwrites"] = names
        return kernel

    return declared


def overwritten_by(function: Any) -> set[str]:
    """What it declares, or anything that it wraps."""
    inner = (
        function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
    )
    own = set(getattr(function, "__dict__", {}).get("hwbench_overwrites", ()))
    return own if inner is None else own | overwritten_by(inner)
