"""Counts what a reference computes and reads, which sets a kernel's floor."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

_LOOKUPS = {"embedding", "index", "index_select", "gather", "take"}
_MOVES = {"cat", "stack", "repeat", "flip", "roll", *_LOOKUPS}
_COPIES = {"_to_copy", "clone"}
_OVERWRITES = {"copy_", "fill_", "zero_"}
_SCATTERS = {"index_put_", "index_copy_", "index_add_", "scatter_", "scatter_add_"}
_MULTIPLY_AND_ADD = {"mv", "addmv", "dot"}
_BY_VALUE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NeedsValues(Exception):
    """The code looks at its tensors' values, so it does not run on the meta device."""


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
    elements_written: Counter[str] = field(default_factory=Counter)


@contextmanager
def counting(inputs: Mapping[str, Tensor]) -> Iterator["Operations"]:
    """The tensors may be on the meta device."""
    operations = Operations(inputs)
    with sdpa_kernel(SDPBackend.MATH), _CausalAttention(operations.work), operations:
        yield operations


class Operations(TorchDispatchMode):
    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.work = Work()
        self._inputs = {tensor.untyped_storage(): name for name, tensor in inputs.items()}
        # A reference may cast a whole table, and then look up a few rows.
        self._copies = WeakKeyDictionary(self._inputs)

    def note_read(self, tensor: Tensor, elements: int | None = None) -> None:
        if source := self._copies.get(tensor.untyped_storage()):
            self.work.elements_read[source] += tensor.numel() if elements is None else elements

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if _BY_VALUE.intersection(func.tags):
                raise NeedsValues from error
            raise
        name, work = func.overloadpacket.__name__, self.work
        if func.is_view or name == "_unsafe_view":
            return result
        made = max((tensor.numel() for tensor in _tensors(result)), default=0)
        work.largest_tensor = max(work.largest_tensor, made)
        if name.endswith("_like") or name.startswith("new_"):
            return result
        given = _tensors((args, kwargs))
        if name in _COPIES and (source := self._copies.get(args[0].untyped_storage())):
            self._copies[result.untyped_storage()] = source
        elif given:
            self._note_traffic(name, given, made)
        if count := flop_registry.get(func.overloadpacket):
            work.matrix_flops += count(*args, **(kwargs or {}), out_val=result)
        elif given and name not in _MOVES | _COPIES | _OVERWRITES | _SCATTERS:
            elements = max(made, *(tensor.numel() for tensor in given))
            work.other_flops += elements * (2 if name in _MULTIPLY_AND_ADD else 1)
        return result

    def _note_traffic(self, name: str, given: Sequence[Tensor], made: int) -> None:
        first, *others = given
        if name not in _OVERWRITES | _SCATTERS:
            self.note_read(first, made if name in _LOOKUPS else None)
        for tensor in others:
            self.note_read(tensor)
        if name.endswith("_") and (target := self._inputs.get(first.untyped_storage())):
            self.work.elements_written[target] += given[-1 if name in _SCATTERS else 0].numel()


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
