"""Whether tokens were drawn as often as they should be. docs/training.md gives the false alarms.

Every row has its own distribution, so each test adds up, over the rows, something whose mean and
range are known. The bounds on such sums hold for any number of rows.
"""

import math

import torch
from torch import Tensor

from hwbench_references._kept_set import KeptSet

# A right kernel trips one side of one test with a probability under exp(-SURPRISE).
SURPRISE = 21.0
LEVELS = (0.01, *(sixteenths / 16 for sixteenths in range(1, 16)), 0.99)
# `uniform` has 24 bits. A kernel that hashes them is off by about 2^-13 in any probability.
_GRAIN = 2.0**-11
# Bernstein's bound needs a range, so log-probabilities stop this far below a row's largest.
_DEPTH = 8.0
_EVENTS = (
    "the last token of the kept set",
    *(f"from the likeliest {level:.0%} of the mass" for level in LEVELS),
    *(f"from the first {level:.0%} of the mass in index order" for level in LEVELS),
)


class Frequencies:
    def __init__(self) -> None:
        self.rows = 0
        self.doubt = self.shift = self.variance = 0.0
        self.seen, self.expected = torch.zeros(2, len(_EVENTS), dtype=torch.float64, device="cpu")

    def add(self, kept: KeptSet, rank: Tensor, counted: Tensor) -> None:
        def total(by_row: Tensor) -> Tensor:
            return by_row.where(counted, 0).sum(0, dtype=torch.float64).cpu()

        by_rank, last = kept.probabilities, kept.size - 1
        by_index = torch.empty_like(by_rank).scatter_(1, kept.order, by_rank)
        events = [((rank == last) & (last > 0), by_rank.gather(1, last) * (last > 0))]
        events += [_prefixes(by_rank, rank), _prefixes(by_index, kept.order.gather(1, rank))]
        self.seen += torch.cat([total(happened) for happened, _ in events])
        self.expected += torch.cat([total(chance) for _, chance in events])

        scores = kept.scores.clamp(min=-_DEPTH)
        centred = scores - (by_rank * scores).sum(-1, keepdim=True)
        self.shift += float(total(centred.gather(1, rank)))
        self.variance += float(total((by_rank * centred.square()).sum(-1, keepdim=True)))
        self.doubt += float(total(kept.doubt + _GRAIN))
        self.rows += int(counted.sum())

    def finding(self, temperature: float) -> str | None:
        seen, expected = self.seen.tolist(), self.expected.tolist()
        surprises = list(map(self._surprise, seen, expected))
        if surprises[0] > SURPRISE and not seen[0]:
            return (
                f"the kept set is too small by one token or more: its last token was never drawn, "
                f"and should be in about {expected[0]:.0f} of {self.rows} rows"
            )
        if abs(self.shift) > self._largest_shift():
            # The mean score's slope against 1 / temperature is the scores' variance.
            sharpness = 1 + self.shift / self.variance if self.variance else 0.0
            guess = f" (about {temperature / sharpness:.2g})" if 0.7 < sharpness < 1.4 else ""
            shape, side = ("sharp", "lower") if self.shift > 0 else ("flat", "higher")
            return (
                f"over {self.rows} rows the distribution is too {shape}, "
                f"as if the temperature were {side}{guess} than {temperature:g}"
            )
        worst = surprises.index(max(surprises))
        if surprises[worst] > SURPRISE:
            return (
                f"the distribution is off: {seen[worst]:.0f} of {self.rows} rows drew "
                f"{_EVENTS[worst]}, and about {expected[worst]:.0f} should"
            )
        return None

    def _surprise(self, seen: float, expected: float) -> float:
        """The exponent of Chernoff's bound, from the nearest mean that rounding allows."""
        if abs(seen - expected) <= self.doubt:
            return 0.0
        mean = expected + math.copysign(self.doubt, seen - expected)
        pairs = ((seen, mean), (self.rows - seen, self.rows - mean))
        return sum(count * math.log(count / usual) for count, usual in pairs if count)

    def _largest_shift(self) -> float:
        """Bernstein's bound. Doubt may move the scores' mean and add to their variance."""
        reach = _DEPTH * SURPRISE / 3
        variance = self.variance + _DEPTH**2 * self.doubt
        return _DEPTH * self.doubt + reach + math.sqrt(reach**2 + 2 * SURPRISE * variance)


def _prefixes(probabilities: Tensor, place: Tensor) -> tuple[Tensor, Tensor]:
    """For each level: whether `place` is in the shortest prefix that reaches it, and its mass."""
    totals = probabilities.cumsum(-1)
    levels = totals.new_tensor(LEVELS).repeat(len(totals), 1)
    ends = torch.searchsorted(totals, levels).clamp(max=totals.shape[1] - 1)
    return place <= ends, totals.gather(1, ends)
