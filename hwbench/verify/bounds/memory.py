"""The errors of the values in one storage, which all the tensors that view it share."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hwbench.verify.bounds.rounding import Estimate


@dataclass
class Memory:
    stored_as: torch.dtype
    """What a kernel may round it to, and so what is computed from it."""
    origins: frozenset[torch.dtype] = frozenset()
    """The dtypes narrower than float32 that it has been through."""
    computed: bool = False
    """False for an input and for copies of its elements."""
    coarse: bool = False
    """Whether it may be FP8 but for a scale, as what is made from 8 bits or integers may."""
    written: bool = False
    """Until the first write, its errors may be the very tensors that another memory holds."""
    _errors: list[Tensor | None] = field(default_factory=lambda: [None] * 3)
    _layout: Any = None
    """That of the tensor whose errors these are. None once they are laid out like the storage."""

    def blank(self) -> "Memory":
        """For another result of the same operation."""
        return Memory(self.stored_as, self.origins, self.computed, self.coarse)

    def attach(self, estimate: Estimate) -> None:
        """To a value that nothing else views yet."""
        self._errors = estimate.parts()
        self._layout = _layout_of(_real(estimate.value))
        estimate.value.untyped_storage().memory = self  # type: ignore[attr-defined]

    def read(self, view: Tensor) -> Estimate:
        noise, drift, shift = self._errors
        if noise is None and drift is None:
            return Estimate(view)
        if (layout := _layout_of(_real(view))) != self._layout:
            self._lay_out(view)
            noise, drift, shift = (e if e is None else e.as_strided(*layout) for e in self._errors)
        return Estimate(view, noise, drift, shift=shift)

    def write(self, view: Tensor, estimate: Estimate) -> None:
        self._lay_out(view, copy=not self.written)
        self.written = True
        # The estimate may be of an overlapping part of this same storage.
        estimate = estimate.map(Tensor.clone)
        view.copy_(estimate.value)
        for which, error in enumerate(estimate.parts()):
            if self._errors[which] is None and error is not None:
                self._errors[which] = _zeros_for(view)
            if (held := self._errors[which]) is not None:
                place = held.as_strided(*_layout_of(_real(view)))
                place.zero_() if error is None else place.copy_(error)

    def _lay_out(self, view: Tensor, copy: bool = False) -> None:
        for which, error in enumerate(self._errors):
            if error is None:
                continue
            if self._layout and (copy or _layout_of(error) != self._layout):
                self._errors[which] = whole = _zeros_for(view)
                whole.as_strided(*self._layout).copy_(error)
            elif copy:
                stored = error.untyped_storage().nbytes() // error.itemsize
                self._errors[which] = whole = _zeros_for(view)
                whole[:stored] = error.as_strided((min(stored, len(whole)),), (1,), 0)
        self._layout = None


def memory_of(tensor: Tensor) -> Memory | None:
    """Every float64 value has one. Integers have one only if they are in doubt."""
    return getattr(tensor.untyped_storage(), "memory", None)


def _real(tensor: Tensor) -> Tensor:
    """A complex number has an error in each of its parts."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _zeros_for(view: Tensor) -> Tensor:
    length = view.untyped_storage().nbytes() // _real(view).itemsize
    return torch.zeros(length, dtype=torch.float64, device=view.device)
