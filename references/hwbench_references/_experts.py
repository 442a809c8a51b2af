"""An expert layer's operands, expert by expert."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hwbench_references._fp8 import decoded


@dataclass(frozen=True)
class Matrix:
    """bfloat16 values, or e4m3 codes and their scales."""

    stored: Tensor
    scales: Tensor | None

    def __getitem__(self, index: int | Tensor) -> "Matrix":
        scales = None if self.scales is None else self.scales[index]
        # torch 2.7 cannot index FP8 on a CPU.
        stored = self.stored.view(torch.uint8) if self.stored.itemsize == 1 else self.stored
        return Matrix(stored[index].view(self.stored.dtype), scales)

    def values(self, dtype: torch.dtype = torch.float64) -> Tensor:
        if self.scales is None:
            return self.stored.to(dtype)
        return decoded(self.stored, self.scales, dtype)


@dataclass(frozen=True)
class Expert:
    """One that has tokens. `x` and `weights` have a row for each."""

    tokens: Tensor
    weights: Tensor
    x: Matrix
    gate_up: Matrix
    down: Matrix

    @property
    def is_fp8(self) -> bool:
        return self.x.scales is not None


def experts_of(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    weights: Tensor,
    ids: Tensor,
    x_scales: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
) -> Iterator[Expert]:
    for index in ids[ids != -1].unique().tolist():
        if not 0 <= index < len(w_down):
            raise ValueError(f"an id must be -1 or one of {len(w_down)} experts, not {index}")
        tokens, turns = (ids == index).nonzero(as_tuple=True)
        yield Expert(
            tokens,
            weights[tokens, turns, None],
            Matrix(x, x_scales)[tokens],
            Matrix(w_gate_up, gate_up_scales)[index],
            Matrix(w_down, down_scales)[index],
        )
