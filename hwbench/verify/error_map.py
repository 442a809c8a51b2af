"""Counts an output's wrong elements on a coarse grid, for the report to draw."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hwbench.results.records import ErrorMap

_MOST_ROWS, _MOST_COLUMNS = 24, 48


class ErrorGrid:
    def __init__(self, shape: Sequence[int]) -> None:
        self._shape = list(shape)
        self._rows, self._columns = math.prod(shape[:-1]), shape[-1] if shape else 1
        self._size = (min(self._rows, _MOST_ROWS), min(self._columns, _MOST_COLUMNS))
        self._counts: list[Tensor] = []

    def add(self, first: int, wrong: Tensor) -> None:
        """`wrong` covers the output from position `first` of its first axis."""
        height, width = self._size
        positions = wrong.reshape(-1).nonzero().flatten() + first * math.prod(self._shape[1:])
        down = positions // self._columns * height // self._rows
        across = positions % self._columns * width // self._columns
        counts = torch.bincount(down * width + across, minlength=height * width)
        self._counts.append(counts.view(height, width).cpu())

    def map(self, name: str) -> ErrorMap:
        height, width = self._size
        elements = torch.outer(_spans(self._rows, height), _spans(self._columns, width))
        ninths = _divided_up(9 * torch.stack(self._counts).sum(0), elements)
        cells = ["".join(map(str, row)) for row in ninths.tolist()]
        return ErrorMap(output=name, shape=self._shape, cells=cells)


def _spans(size: int, cells: int) -> Tensor:
    """How many positions fall in each cell of an axis."""
    return _divided_up(torch.arange(cells + 1, device="cpu") * size, cells).diff()


def _divided_up(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return -(-dividend // divisor)
