"""Decides whether a time has changed. docs/compare.md explains the method.

It works on the logarithm of new over old, in which errors add and faster mirrors slower.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, median, stdev
from typing import Literal

import numpy as np

from hwbench.results.records import Timing
from hwbench.timing.stopping import median_interval

Verdict = Literal["slower", "faster", "same", "inconclusive"]
CONFIDENCE = 0.95
LEAST_SAMPLES = 5
_STRETCHES = 4
_LEAST_PAIRS, _MOST_PAIRS = 8, 1000
# One tick of a device's timestamps.
_TICK_US = 0.032
# The lower quartile of the distances between normal draws, in standard deviations.
_QUARTILE_DISTANCE = math.sqrt(2) * NormalDist().inv_cdf(5 / 8)


@dataclass(frozen=True)
class _Prior:
    """How far an unchanged time moves between runs, as a standard deviation."""

    least: float
    usual: float
    most: float
    """Without a limit, a change that touched everything would be excused as drift."""


_DEVICE_CLOCK, _HOST_CLOCK = _Prior(0.005, 0.01, 0.02), _Prior(0.015, 0.10, 0.15)


@dataclass(frozen=True)
class Change:
    verdict: Verdict
    ratio: float
    interval: tuple[float, float] | None
    """None if there are too few samples."""


@dataclass(frozen=True)
class Drift:
    """What was allowed for, beyond each timing's own noise."""

    scatter: float
    measured: bool
    shift: float


def changes(
    pairs: Sequence[tuple[Timing, Timing]], controls: Sequence[float], threshold: float
) -> tuple[list[Change], list[Drift]]:
    """`controls` are new over old for code that did not change. Drift is told for each clock."""
    # Bonferroni: all the intervals hold together, however many there are.
    reach = NormalDist().inv_cdf(1 - (1 - CONFIDENCE) / 2 / max(1, len(pairs)))
    priors = [_prior(pair) for pair in pairs]
    drifts = {}
    for prior in dict.fromkeys(priors):
        moves = [_move(*pair) for pair, own in zip(pairs, priors, strict=True) if own is prior]
        drifts[prior] = _drift(moves, controls, prior)
    found = [
        _change(*pair, drifts[prior], reach, math.log1p(threshold))
        for pair, prior in zip(pairs, priors, strict=True)
    ]
    return found, list(drifts.values())


def _prior(pair: tuple[Timing, Timing]) -> _Prior:
    # Events count the host's delays too.
    hosts = any(timing.timer in ("wall clock", "events") for timing in pair)
    return _HOST_CLOCK if hosts else _DEVICE_CLOCK


def _centre(timing: Timing) -> float:
    return median(timing.samples_us or [0]) or timing.median_us


def _move(old: Timing, new: Timing) -> float:
    return math.log(_centre(new)) - math.log(_centre(old))


def _drift(moves: Sequence[float], controls: Sequence[float], prior: _Prior) -> Drift:
    shift = median(map(math.log, controls)) if controls else 0.0
    shift = min(max(shift, -3 * prior.most), 3 * prior.most)
    if len(moves) < _LEAST_PAIRS:
        return Drift(prior.usual, False, shift)
    # Rousseeuw and Croux's Qn: it stays small even if half of the kernels really changed.
    some = np.array(moves[:: math.ceil(len(moves) / _MOST_PAIRS)])
    distances = np.abs(some[:, None] - some)[np.triu_indices(len(some), 1)]
    scatter = float(np.quantile(distances, 0.25)) / _QUARTILE_DISTANCE
    return Drift(min(max(scatter, prior.least), prior.most), True, shift)


def _change(old: Timing, new: Timing, drift: Drift, reach: float, limit: float) -> Change:
    move = _move(old, new)
    if min(len(old.samples_us), len(new.samples_us)) < LEAST_SAMPLES:
        return Change("inconclusive", _ratio(move), None)
    tick = _TICK_US / min(_centre(old), _centre(new))
    margin = reach * math.hypot(_standard_error(old), _standard_error(new), drift.scatter, tick)
    # The machine may or may not be the cause, so the interval spans both readings.
    excuses = (0.0, drift.shift, _clock_shift(old, new))
    low, high = move - margin - max(excuses), move + margin - min(excuses)
    verdict: Verdict = "inconclusive"
    if low > limit:
        verdict = "slower"
    elif high < -limit:
        verdict = "faster"
    elif -limit <= low and high <= limit:
        verdict = "same"
    return Change(verdict, _ratio(move), (_ratio(low), _ratio(high)))


def _ratio(move: float) -> float:
    return math.exp(min(move, 700))


def _standard_error(timing: Timing) -> float:
    """Of the median, as a share of it."""
    samples = timing.samples_us
    low, high = median_interval(samples)
    if_independent = (high - low) / 2 / NormalDist().inv_cdf(0.975)
    # Samples that wander are worth less than their count, which shows between stretches of them.
    stretches = [float(np.median(part)) for part in np.array_split(samples, _STRETCHES)]
    return max(if_independent, stdev(stretches) / math.sqrt(_STRETCHES)) / _centre(timing)


def _clock_shift(old: Timing, new: Timing) -> float:
    """The most that a change in the core clock could have moved the time."""
    if not (old.core_mhz and new.core_mhz and min(*old.core_mhz, *new.core_mhz) > 0):
        return 0.0
    return math.log(fmean(old.core_mhz) / fmean(new.core_mhz))
