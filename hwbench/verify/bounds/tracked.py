"""A float64 tensor that knows the rounding errors of its values."""

from __future__ import annotations

from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from hwbench.core.arithmetic import Arithmetic
from hwbench.verify.bounds import precision
from hwbench.verify.bounds.declared import flushed
from hwbench.verify.bounds.memory import Memory, memory_of
from hwbench.verify.bounds.rounding import Estimate
from hwbench.verify.bounds.widened import (
    Widened,
    unwrapped,
)


class Tracked(Widened):
    @cached_property
    def memory(self) -> Memory:
        memory = memory_of(self.wide)
        assert memory
        return memory

    def keep_in_float32(self, cancels: bool) -> None:
        """What `Op.in_float32` calls, on a copy."""
        memory = Memory(torch.float32, computed=self.memory.computed, coarse=self.memory.coarse)
        memory.attach(Estimate(self.wide) if cancels else estimate_of(self))
        self.memory = memory

    def seen_as(self, dtype: torch.dtype) -> Self:
        held = self.memory
        held.stored_as = precision.narrowest([held.stored_as, precision.computed_in(dtype)])
        return super().seen_as(dtype)


def estimate_of(tensor: Tensor) -> Estimate:
    values = unwrapped(tensor)
    memory = memory_of(values)
    return memory.read(values) if memory else Estimate(values)


def held_by(tensor: Tensor) -> Memory:
    """Integers that are in no doubt are as exact as a float64 constant."""
    return memory_of(unwrapped(tensor)) or Memory(torch.float64, computed=True, coarse=True)


def write(target: Tensor, result: Tensor, arithmetic: Arithmetic) -> None:
    place, written = unwrapped(target), held_by(result)
    estimate = estimate_of(result).map(lambda part: part.to(place.device))
    estimate = precision.cast(estimate, estimate.value.to(place.dtype), written, target.dtype)
    estimate = flushed(estimate, target.dtype, arithmetic)
    if not (memory := memory_of(place)):
        if estimate.drift is None:
            place.copy_(estimate.value)
            return
        (memory := Memory(torch.float32)).attach(Estimate(place))
    memory.write(place, estimate)
    if memory.stored_as == torch.float64:
        memory.stored_as = written.stored_as
    memory.origins |= written.origins
    memory.computed |= written.computed
    memory.coarse |= written.coarse
