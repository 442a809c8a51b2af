"""Follows which bytes of memory hold no defined value, through launches and torch's copies."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves

NEVER_WRITTEN = 1
"""A byte's mark. 0 is for a defined one, and each higher number stands for a cause."""
_LAST_CAUSE = 255
_COPIES = ("clone", "_to_copy", "copy_")


class Marks:
    """One for each byte of a storage. Each is kept XORed with `blank`, the mark that they all
    start with, so that the array takes no memory where nothing has happened."""

    def __init__(self, size: int, blank: int = 0) -> None:
        self.size, self.blank = size, blank
        self.is_clear = not blank
        """Whether every byte is known to be defined."""
        self._array = np.zeros(0, np.uint8)

    def array(self) -> NDArray[np.uint8]:
        if len(self._array) < self.size:
            kept, self._array = self._array, np.zeros(self.size, np.uint8)
            self._array[: len(kept)] = kept
        self.is_clear = False
        return self._array

    def beside(self, tensor: Tensor) -> NDArray[np.uint8]:
        """With the tensor's shape, and a last axis for each element's bytes."""
        size = tensor.element_size()
        strides = (*(stride * size for stride in tensor.stride()), 1)
        start = int(tensor.storage_offset()) * size
        return np.ndarray((*tensor.shape, size), np.uint8, self.array(), start, strides)


class Undefined:
    def __init__(self, unwritten: list[Tensor]) -> None:
        """`unwritten` is filled later, with tensors that were allocated before the call."""
        self._unwritten = unwritten
        self.stores: list[Callable[[int], str | None]] = []
        """For each launch that stored undefined values: who stored the one at an address."""
        self._marks: WeakKeyDictionary[torch.UntypedStorage, Marks] = WeakKeyDictionary()
        self._causes: dict[str, int] = {}

    def cause(self, text: str) -> int:
        """The mark for values that are undefined because of `text`."""
        return self._causes.setdefault(text, min(len(self._causes) + 2, _LAST_CAUSE))

    def described(self, mark: int) -> str:
        return " or ".join([text for text, own in self._causes.items() if own == mark][:3])

    def marks_of(self, tensor: Tensor) -> Marks:
        self._take_unwritten()
        storage = tensor.untyped_storage()
        if (marks := self._marks.get(storage)) is None:
            marks = self._marks[storage] = Marks(0)
        marks.size = storage.nbytes()
        return marks

    def allocated(self, tensor: Tensor) -> None:
        """Nothing has written its storage yet."""
        self._marks[tensor.untyped_storage()] = Marks(0, NEVER_WRITTEN)

    def forget(self, tensor: Tensor) -> None:
        """Something that is not followed may have written any of its storage."""
        self._take_unwritten()
        self._marks.pop(tensor.untyped_storage(), None)

    def follow(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], made: Any) -> None:
        """After one of torch's operations. Undefined values are NaN in memory, so what its
        arithmetic makes of them shows as NaN in its results."""
        name = func.overloadpacket.__name__
        if func.is_view or torch.Tag.inplace_view in func.tags or name.startswith("resize"):
            return
        if "empty" in name:
            if _is_plain(made):
                self.allocated(made)
        elif name in _COPIES:
            self._put(made, self._of(args[name == "copy_"]))
        else:
            mark = self._mark_of_nans(tree_leaves(args))
            for tensor in written_by(func, args, kwargs):
                self._put(tensor, None)
            for tensor in filter(_is_float, tree_leaves(made) if mark else ()):
                if (nans := tensor.isnan().numpy()).any():
                    self._put(tensor, np.asarray(nans * np.uint8(mark)))

    def _mark_of_nans(self, operands: Sequence[Any]) -> int:
        """0 unless some operand is undefined, and no other could account for a NaN."""
        floats = [(tensor, self._of(tensor)) for tensor in operands if _is_float(tensor)]
        mark = max((int(marks.max()) for _, marks in floats if marks is not None), default=0)
        if not mark or any(isinstance(value, float) and math.isnan(value) for value in operands):
            return 0
        for tensor, marks in floats:
            odd = ~tensor.isfinite().numpy()
            if np.any(odd if marks is None else odd & (marks == 0)):
                return 0
        return mark

    def first_in(self, name: str, tensor: Tensor, unspecified: Sequence[int]) -> str | None:
        """The first element of an output to which a kernel stored an undefined value."""
        if not self.stores or (marks := self._of(tensor)) is None:
            return None
        if unspecified:
            marks[..., list(unspecified)] = 0
        if not len(spoilt := np.argwhere(marks > NEVER_WRITTEN)):
            return None
        index = spoilt[0].tolist()
        offset = sum(place * stride for place, stride in zip(index, tensor.stride(), strict=True))
        address = tensor.data_ptr() + offset * tensor.element_size()
        store = next(filter(None, (find(address) for find in reversed(self.stores))), None)
        return (
            f"{name}{index or ''} is undefined"
            + f", as are {len(spoilt) - 1} more elements" * (len(spoilt) > 1)
            + f": it comes from {self.described(int(marks[tuple(index)]))}"
            + f", and is stored at {store}" * bool(store)
        )

    def _take_unwritten(self) -> None:
        while self._unwritten:
            self.allocated(self._unwritten.pop())

    def _of(self, tensor: Any) -> NDArray[np.uint8] | None:
        """Each element's mark, unless all are defined."""
        if not _is_plain(tensor) or not tensor.numel() or (marks := self.marks_of(tensor)).is_clear:
            return None
        found = marks.beside(tensor) ^ np.uint8(marks.blank)
        return np.asarray(found.max(-1)) if found.any() else None

    def _put(self, tensor: Any, values: NDArray[np.uint8] | None) -> None:
        if not _is_plain(tensor) or not tensor.numel():
            return
        marks = self.marks_of(tensor)
        if values is not None:
            marks.beside(tensor)[...] = values[..., None] ^ np.uint8(marks.blank)
        elif tensor.is_contiguous() and tensor.nbytes == marks.size:
            self.forget(tensor)
        elif not marks.is_clear:
            marks.beside(tensor)[...] = marks.blank


def written_by(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that one of torch's operations changes."""
    if not func._schema.is_mutable:
        return []
    parameters = func._schema.arguments
    given = {**dict(zip((p.name for p in parameters), args, strict=False)), **kwargs}
    changed = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    return list(tree_leaves([given.get(name) for name in changed]))


def _is_float(value: Any) -> bool:
    return _is_plain(value) and value.is_floating_point() and value.itemsize > 1


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided
