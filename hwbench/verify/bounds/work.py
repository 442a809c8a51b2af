"""Counts the arithmetic of ordinary torch code while it runs, autograd included."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from hwbench.verify.bounds.operators import leaves, packets
from hwbench.verify.bounds.selections import MOVES
from hwbench.verify.bounds.widened import is_composite, is_view

_FREE = packets(f"{MOVES} _to_copy copy_ fill_ zero_ zeros_like ones_like full_like empty_like")


@dataclass
class Work:
    matrix_flops: int = 0
    """Of matrix products and convolutions: two for each multiply and add."""
    other_flops: int = 0
    """One for each element of any other operation that does more than move them."""
    largest_intermediate: int = 0
    """The elements of the largest tensor that an operation made."""

    @property
    def flops(self) -> int:
        """Where there are products, only they are counted, as is the custom."""
        return self.matrix_flops or self.other_flops


class WorkCounter(ExitStack):
    def __enter__(self) -> Self:
        self.work = Work()
        # A fused attention kernel would hide its products, and its scores.
        self.enter_context(sdpa_kernel(SDPBackend.MATH))
        self.enter_context(_CausalDiscount(self.work))
        self.enter_context(_Counting(self.work))
        return self


def work_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Work:
    with WorkCounter() as counter:
        function(*args, **kwargs)
    return counter.work


class _Counting(TorchDispatchMode):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        work, packet, kwargs = self.work, func.overloadpacket, kwargs or {}
        if is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if is_view(func):
            return result
        made, given = leaves(Tensor, result), leaves(Tensor, (args, kwargs))
        work.largest_intermediate = max(work.largest_intermediate, *map(Tensor.numel, made), 0)
        if packet in flop_registry:
            work.matrix_flops += flop_registry[packet](*args, **kwargs, out_val=result)
        elif packet not in _FREE and any(tensor.is_floating_point() for tensor in given):
            work.other_flops += max(map(Tensor.numel, made + given))
        return result


class _CausalDiscount(TorchFunctionMode):
    """No kernel needs to compute the scores that a causal mask hides."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch._C._nn.scaled_dot_product_attention:
            return result
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        given = {**dict(zip(names, args, strict=False)), **(kwargs or {})}
        if given.get("is_causal"):
            keys, width = given["key"].shape[-2:]
            hidden = sum(range(max(keys - result.shape[-2], 0), keys))
            saved = 2 * result.shape[:-2].numel() * hidden * (width + result.shape[-1])
            self._save(saved)
            if result.requires_grad and all(given[name].requires_grad for name in names[:3]):
                result.register_hook(lambda _: self._save(2 * saved))
        return result

    def _save(self, flops: int) -> None:
        self.work.matrix_flops -= flops
