"""Counts what a reference computes and reads, which sets a kernel's floor."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

_LOOKUPS = {"embedding", "index", "index_select", "gather", "take"}
_MOVES = {"_to_copy", "clone", "copy_", "cat", "stack", "repeat", "flip", "roll", *_LOOKUPS}
_MULTIPLY_AND_ADD = {"mv", "addmv", "dot"}


@dataclass
class Work:
    matrix_flops: int = 0
    """Of matrix products and convolutions."""
    other_flops: int = 0
    """One for each element of each other operation."""
    masked_flops: int = 0
    """Those of the forward matrix products that a causal mask makes needless."""
    largest_tensor: int = 0
    elements_read: Counter[str] = field(default_factory=Counter)
    """Of each input, counting those that are read twice as two."""


@contextmanager
def counting(inputs: Mapping[str, Tensor]) -> Iterator[Work]:
    """The tensors may be on the meta device."""
    work = Work()
    with sdpa_kernel(SDPBackend.MATH), _CausalAttention(work), _Operations(work, inputs):
        yield work


class _Operations(TorchDispatchMode):
    def __init__(self, work: Work, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._work = work
        self._names = {tensor.untyped_storage(): name for name, tensor in inputs.items()}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, work = func(*args, **(kwargs or {})), self._work
        name = func.overloadpacket.__name__
        if func.is_view or name == "_unsafe_view":
            return result
        made = max((tensor.numel() for tensor in _tensors(result)), default=0)
        work.largest_tensor = max(work.largest_tensor, made)
        only_shapes = name.endswith("_like") or name.startswith("new_")
        read = [] if only_shapes else _tensors((args, kwargs))
        for tensor in read:
            if source := self._names.get(tensor.untyped_storage()):
                looked_up = name in _LOOKUPS and tensor is args[0]
                work.elements_read[source] += made if looked_up else tensor.numel()
        if count := flop_registry.get(func.overloadpacket):
            work.matrix_flops += count(*args, **(kwargs or {}), out_val=result)
        elif read and name not in _MOVES:
            elements = max(made, *(tensor.numel() for tensor in read))
            work.other_flops += elements * (2 if name in _MULTIPLY_AND_ADD else 1)
        return result


class _CausalAttention(TorchFunctionMode):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        before, kwargs = self._work.matrix_flops, kwargs or {}
        result = func(*args, **kwargs)
        if func is torch._C._nn.scaled_dot_product_attention and kwargs.get("is_causal"):
            self._work.masked_flops += (self._work.matrix_flops - before) // 2
        return result


def _tensors(nested: Any) -> list[Tensor]:
    leaves = tree_leaves(nested)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
