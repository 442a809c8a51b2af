"""A kernel's own backward kernel, which takes autograd's place."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

from hwbench.core.errors import KernelFault, UsageError
from hwbench.core.overwrites import overwritten_by
from hwbench.core.signature import signature_of

SAVED = "saved"


class Backward:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = signature_of(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = {p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def fresh_state(self) -> dict[str, Any]:
        """The keywords by which one forward pass leaves something for its backward pass."""
        return {SAVED: {}} if SAVED in self.names else {}

    def __call__(self, offered: Mapping[str, Any]) -> Any:
        if strangers := [name for name in self._required if name not in offered]:
            choices = ", ".join(name for name in offered if not name.startswith("_"))
            raise KernelFault(
                f"its backward kernel takes {', '.join(strangers)}, and may take {choices}"
            )
        names = offered.keys() if self._takes_all else self.names & offered.keys()
        return self.function(**{name: offered[name] for name in names})


def with_backward(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel `forward`, whose gradients come from `backward` and not from autograd.

    `backward` takes by name what it needs of the arguments, the outputs, and their incoming
    gradients such as `grad_y`. It fills the inputs' gradients that it names, such as `grad_x`, and
    returns the rest in order. If both name `saved`, they share a dict that is new for each call.
    """
    if not (callable(forward) and callable(backward)):
        raise UsageError("with_backward takes two functions: the kernel, and its backward kernel")
    signature = signature_of(forward)
    saves = SAVED in signature.parameters

    @wraps(forward, updated=())
    def kernel(*positional: Any, **keywords: Any) -> Any:
        saved = keywords.pop(SAVED, {})
        return forward(*positional, **keywords, **({SAVED: saved} if saves else {}))

    shown = [parameter for name, parameter in signature.parameters.items() if name != SAVED]
    vars(kernel).update(
        __signature__=signature.replace(parameters=shown),
        hwbench_backward=Backward(backward),
        hwbench_overwrites=tuple(overwritten_by(backward)),
    )
    return kernel


def backward_of(function: Any) -> Backward | None:
    """Its own, or that of anything that it wraps."""
    own = getattr(function, "__dict__", {}).get("hwbench_backward")
    inner = (
        function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
    )
    return own or (None if inner is None else backward_of(inner))
