"""Tells a kernel that has no backward pass from one whose backward pass is broken."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hwbench.core.phases import innermost, module_of


def refused_by_autograd(call: Callable[[], object]) -> bool:
    """Of a call that raised: whether the operation that raises works when nothing needs a gradient.

    That is so for `out=`, for `.numpy()` and for a write to an input.
    """
    probe = _Probe()
    with suppress(Exception), probe:
        call()
    return probe.refused


class _Probe(TorchFunctionMode):
    refused = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given = args, kwargs or {}
        try:
            return func(*given[0], **given[1])
        except RuntimeError:
            if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(given)):
                args, kwargs = tree_map_only(Tensor, Tensor.detach, given)
                func(*args, **kwargs)
                self.refused = True
            raise


def lacks_a_formula(error: Exception, outputs: Iterable[Tensor]) -> bool:
    """Of an error in the backward pass: whether it is torch's way to say that there is none."""
    origin = innermost(error)
    module, function = module_of(origin), origin.tb_frame.f_code.co_name
    if module == "torch._library.autograd":
        # A custom operator with no `register_autograd`.
        return function == "backward" and not origin.tb_frame.f_locals["info"]._backward_fn
    if module in ("torch.autograd.function", "torch.autograd.graph"):
        # A Function with no `backward`, or one of torch's operators with no derivative.
        return isinstance(error, NotImplementedError) or _has_placeholder(outputs)
    return False


def _has_placeholder(outputs: Iterable[Tensor]) -> bool:
    waiting: list[torch.autograd.graph.Node | None] = [output.grad_fn for output in outputs]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if type(node).__name__ == "NotImplemented":
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False
