"""Positions that come from ranking values. Where those are close, several answers are right."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Ranking:
    """What `topk`, `sort`, `argmax` and the like ranked, and the positions that they gave."""

    index: Tensor
    axis: int
    keys: Tensor
    reach: Tensor
    """The largest error of each key."""
    rank_reach: Tensor | None = None
    """The same for the value at each rank, which may be that of any key nearby."""
    runs: Tensor | None = None
    """For each key, the number of its run of close keys. Only those of one run change places."""

    def wrong(self, got: Tensor) -> Tensor:
        """Where a position is out of range, is given twice, or points at a key of another rank."""
        axis, length = self.axis, self.keys.shape[self.axis]
        shape = list(self.keys.shape)
        shape[axis] = -1
        given, right = got.long().reshape(shape), self.index.reshape(shape)
        inside = given.clamp(0, length - 1)
        one, other = (self.keys.gather(axis, at) for at in (inside, right))
        room = self.reach.gather(axis, inside) + self.reach.gather(axis, right)
        if self.rank_reach is not None:
            room = room + self.rank_reach.reshape(shape)
        near = ((one - other).abs() <= room) | (one == other) | (one.isnan() & other.isnan())
        uses = torch.zeros_like(self.keys, dtype=torch.int32)
        uses.scatter_add_(axis, inside, torch.ones_like(inside, dtype=torch.int32))
        return ((given != inside) | ~near | (uses.gather(axis, inside) > 1)).view(got.shape)

    def rivals(self, at: Tensor, values: Tensor, reach: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each key, the least, the largest and the count of the values that fall in its run.

        `at` holds the key that each value belongs to.
        """
        assert self.runs is not None
        runs, axis = self.runs, self.axis
        low, high, count = (
            torch.zeros_like(self.keys)
            .scatter_reduce(axis, runs.gather(axis, at), part, how, include_self=False)
            .gather(axis, runs)
            for part, how in (
                (values - reach, "amin"),
                (values + reach, "amax"),
                (torch.ones_like(values), "sum"),
            )
        )
        return low, high, count

    @property
    def positions(self) -> Tensor:
        """Each key's own."""
        keys = self.keys.movedim(self.axis, -1)
        along = torch.arange(keys.shape[-1], device=keys.device)
        return along.expand(keys.shape).movedim(-1, self.axis)

    def gave(self, values: Tensor) -> bool:
        """Whether these are its positions, in any shape and integer dtype."""
        alike = values.numel() == self.index.numel() > 0
        return alike and torch.equal(values.flatten().long(), self.index.flatten())
