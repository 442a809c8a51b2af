"""Timing several sides in turns, from a cold cache."""

from collections.abc import Sequence
from functools import partial
from statistics import median

from hwbench.core.device import Device
from hwbench.timing.sampler import Sampler
from hwbench.timing.timers import Subject
from hwbench.verify.trial import Trial

REPEATS = 5


def judged(trial: Trial) -> Subject:
    trial.verify()
    return Subject(trial.call, prepare=partial(trial.load, 1))


def median_times(device: Device, subjects: Sequence[Subject]) -> list[float]:
    sampler = Sampler(device)
    runs = [sampler.measure(subjects) for _ in range(REPEATS)]
    assert all(timing.timer == "profiler" for run in runs for timing in run)
    return [median(timing.median_us for timing in side) for side in zip(*runs, strict=True)]
