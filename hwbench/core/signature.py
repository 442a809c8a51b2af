"""Works out from a kernel's signature how it is to be called."""

import inspect
from collections.abc import Callable
from typing import Any

from hwbench.core.op import Op
from hwbench.core.overwrites import overwritten_by


def fills_outputs(function: Callable[..., Any], op: Op) -> bool:
    """Whether the function names outputs as parameters, and so receives them allocated."""
    parameters = signature_of(function).parameters
    return any(name in parameters for name in op.output_names if name not in op.argument_names)


def misfit(function: Callable[..., Any], op: Op) -> str | None:
    """Why the function cannot be called as this op, if it cannot."""
    names = op.argument_names + (op.output_names if fills_outputs(function, op) else [])
    try:
        signature_of(function).bind(**dict.fromkeys(names))
    except TypeError as error:
        return (
            f"{op.name} calls it with the keywords {', '.join(op.argument_names)}, "
            f"and with {', '.join(op.output_names)} to fill if it names them ({error})"
        )
    if strangers := overwritten_by(function) - {*op.argument_names, *op.tensor_shapes}:
        inputs = ", ".join(op.tensor_shapes)
        return f"it overwrites {', '.join(sorted(strangers))}, but {op.name}'s inputs are {inputs}"
    return None


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:
        # A compiled extension's function has none, so the call itself has to tell.
        return inspect.signature(lambda **_: None)
