"""When there are enough samples."""

import math
from collections.abc import Sequence
from statistics import median

LEAST_SAMPLES = 15
_TIGHT = 0.01
_STEADY = 0.02
# Device timestamps tick every 32 ns, so closer times cannot be told apart.
_RESOLUTION_US = 0.07


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """A 95% confidence interval for the median, from order statistics: it assumes no shape."""
    ordered = sorted(samples)
    outside = max(0, math.floor((len(ordered) - 1.96 * math.sqrt(len(ordered))) / 2 - 0.5))
    return ordered[outside], ordered[-1 - outside]


def is_tight(samples: Sequence[float]) -> bool:
    low, high = median_interval(samples)
    return (high - low) / 2 <= max(_TIGHT * median(samples), _RESOLUTION_US)


def drift(samples: Sequence[float]) -> float:
    """How much the last third differs from the first, or 0 if noise could explain it."""
    third = len(samples) // 3
    if third < 4:
        return 0.0
    early, late = samples[:third], samples[-third:]
    (early_low, early_high), (late_low, late_high) = median_interval(early), median_interval(late)
    change = median(late) - median(early)
    apart = late_low > early_high or late_high < early_low
    if apart and abs(change) > max(_STEADY * median(late), _RESOLUTION_US):
        return change / max(median(early), _RESOLUTION_US)
    return 0.0
