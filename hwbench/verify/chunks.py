"""Cuts a problem into parts that can be evaluated apart, so that float64 never holds it whole."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from hwbench.core.op import Output


@dataclass(frozen=True)
class _Cut:
    axes: Mapping[str, int]
    units: int
    """How many independent parts lie along it. One may span several positions of a tensor."""
    step: int


class Chunks:
    def __init__(
        self,
        specs: Mapping[str, Output],
        independent_axes: Sequence[Mapping[str, int]],
        intermediate: int,
        wanted_elements: int,
    ) -> None:
        self._specs = specs
        self._cuts: list[_Cut] = []
        sizes = {name: spec.numel for name, spec in specs.items()}
        for axes in independent_axes:
            axes = {name: axis for name, axis in axes.items() if name in specs}
            units = min(specs[name].shape[axis] for name, axis in axes.items())
            largest = max(intermediate, *(sizes[name] for name in axes))
            # What every chunk shares is worked on again for each, so they must not be far smaller.
            shared = sum(size for name, size in sizes.items() if name not in axes)
            step = min(units, max(1, max(wanted_elements, shared // 8) * units // largest))
            self._cuts.append(_Cut(axes, units, step))
            sizes.update({name: sizes[name] * step // units for name in axes})
            intermediate = intermediate * step // units
        self.sizes = sizes
        """The elements of each tensor that one chunk holds."""
        self.intermediate = intermediate

    def is_cut(self, name: str) -> bool:
        return self.sizes[name] < self._specs[name].numel

    def parts_in(self, name: str) -> int:
        """How many chunks add up to each element of this output."""
        parts = 1
        for cut in self._cuts:
            parts *= 1 if name in cut.axes else -(-cut.units // cut.step)
        return parts

    def __iter__(self) -> Iterator[dict[str, tuple[slice, ...]]]:
        """For each chunk, the part of each tensor that belongs to it."""
        for firsts in product(*(range(0, cut.units, cut.step) for cut in self._cuts)):
            index = {n: [slice(0, size) for size in spec.shape] for n, spec in self._specs.items()}
            for cut, first in zip(self._cuts, firsts, strict=True):
                for name, axis in cut.axes.items():
                    span = self._specs[name].shape[axis] // cut.units
                    index[name][axis] = slice(first * span, min(first + cut.step, cut.units) * span)
            yield {name: tuple(slices) for name, slices in index.items()}
