"""Warms a device up, controls its cache, and samples until the median is known."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import median

from hwbench.core.device import Clocks, Device
from hwbench.results.records import Timing
from hwbench.timing.batches import Batches
from hwbench.timing.launches import launches_of
from hwbench.timing.readings import Reading, Subject, Timer, TimerUnavailable
from hwbench.timing.stopping import LEAST_SAMPLES, drift, is_tight, median_interval
from hwbench.timing.timers import timers_for

BUDGET_S = 0.5
SETTLE_S = 0.25
_WARM_UP_ROUNDS = 5
_FIRST_BATCH = 20
_MOST_SAMPLES = 500
# Where a trace costs seconds, calls are cheap beside it, but for the records that they add to it.
_SLOW_BUDGETS, _SLOW_CALLS = 4, 200


class Sampler:
    def __init__(self, device: Device, clock: Callable[[], float] = time.perf_counter) -> None:
        self.device, self.clock = device, clock
        self._last_busy = -math.inf
        self._batches: dict[str, Batches] = {}

    @cached_property
    def timers(self) -> list[Timer]:
        return timers_for(self.device)

    @property
    def is_slow(self) -> bool:
        """Whether each measurement costs seconds, however few its calls."""
        return any(batches.is_slow for batches in self._batches.values())

    def measure(
        self,
        subjects: Sequence[Subject],
        cache: str = "cold",
        budget_s: float = BUDGET_S,
        settle: bool = True,
        slow_traces: int = 2,
    ) -> list[Timing]:
        """One timing for each subject. They take turns, so that drift touches all alike.

        A profiler that is slow is asked for `slow_traces` at most.
        """
        calls = [self._with_cache(subject, cache) for subject in subjects]
        if cache == "cold" and not self.device.flushes:
            cache = "unflushed"
        has_idled = any(batches.may_be_slow for batches in self._batches.values())
        host_us, round_s = self._warm_up(calls, settle or has_idled)
        warnings = []
        for timer in self.timers:
            batches = self._batches_of(timer)
            try:
                readings, clocks = self._sample(
                    batches, calls, budget_s * len(calls), round_s, slow_traces
                )
                break
            except TimerUnavailable as error:
                warnings.append(f"the {timer.name} did not work ({error}): this time is coarser")
        else:
            raise TimerUnavailable("; ".join(warnings))
        self._last_busy = batches.last_busy if batches.may_be_slow else self.clock()
        return [
            _summary(own, median(host), timer.name, cache, clocks, warnings)
            for own, host in zip(readings, host_us, strict=True)
        ]

    def _batches_of(self, timer: Timer) -> Batches:
        if timer.name not in self._batches or self._batches[timer.name].timer is not timer:
            self._batches[timer.name] = Batches(timer, self.clock)
        return self._batches[timer.name]

    def _with_cache(self, subject: Subject, cache: str) -> Subject:
        def cold() -> None:
            subject.prepare()
            self.device.flush_cache()

        def warm() -> None:
            subject.prepare()
            with subject.running():
                returned = subject.run()
                self.device.synchronize()
            subject.finish(returned)
            subject.prepare()

        return replace(subject, prepare=cold if cache == "cold" else warm)

    def _warm_up(self, calls: Sequence[Subject], settle: bool) -> tuple[list[list[float]], float]:
        """Also gives host times, which a profiler would inflate, and the length of a round."""
        started = self.clock()
        idle = started - self._last_busy >= self.device.stays_warm_s
        host_us: list[list[float]] = [[] for _ in calls]
        rounds: list[float] = []
        while True:
            round_started = self.clock()
            for call, times in zip(calls, host_us, strict=True):
                call.prepare()
                self.device.synchronize()
                with call.running():
                    before = self.clock()
                    returned = call.run()
                    times.append((self.clock() - before) * 1e6)
                    self.device.synchronize()
                call.finish(returned)
                del returned
            rounds.append(self.clock() - round_started)
            # The first rounds judge new outputs and may compile, which warms nothing up.
            settled = sum(rounds[2:]) >= SETTLE_S
            if settled or (len(rounds) >= _WARM_UP_ROUNDS and not (idle and settle)):
                recent = -max(1, len(rounds) // 2)
                return [times[recent:] for times in host_us], median(rounds[recent:])

    def _sample(
        self,
        batches: Batches,
        calls: Sequence[Subject],
        budget_s: float,
        round_s: float,
        slow_traces: int,
    ) -> tuple[list[list[Reading]], list[Clocks]]:
        deadline, round_s = self.clock() + budget_s, max(round_s, 1e-6)
        readings: list[list[Reading]] = [[] for _ in calls]
        clocks = []
        while True:
            wanted, left_s = len(readings[0]), deadline - self.clock()
            if is_slow := batches.is_slow:
                wanted, left_s = _SLOW_CALLS // len(calls), budget_s * _SLOW_BUDGETS
            rounds = max(5, min(max(_FIRST_BATCH, wanted), int(left_s / round_s)))
            # After a slow trace the clocks would be those of an idle device.
            before = self.device.clocks() if is_slow else None
            batch = batches.measure([*calls] * rounds)
            for turn, own in enumerate(readings):
                own += batch[turn :: len(calls)]
            if now := before if is_slow else self.device.clocks():
                clocks.append(now)
            if is_slow:
                readings, slow_traces = _steady_part(readings), slow_traces - 1
            samples = _samples_of(readings)
            count, drifts = len(samples[0]), any(map(drift, samples))
            if is_slow:
                if not slow_traces or (not drifts and all(map(is_tight, samples))):
                    return readings, clocks
            elif self.clock() >= deadline and not batches.may_be_slow:
                return readings, clocks
            elif drifts:
                readings = [own[count // 2 :] for own in readings]
            elif count >= _MOST_SAMPLES or (count >= LEAST_SAMPLES and all(map(is_tight, samples))):
                return readings, clocks
            if batches.may_be_slow:
                # The device has idled while the trace was written.
                self._last_busy = batches.last_busy
                self._warm_up(calls, settle=True)
                deadline = self.clock() + budget_s


def _samples_of(readings: Sequence[Sequence[Reading]]) -> list[list[float]]:
    return [[reading.microseconds for reading in own] for own in readings]


def _steady_part(readings: list[list[Reading]]) -> list[list[Reading]]:
    """A profiler that is slow to start lets the device cool, so a trace warms it up again."""
    while (half := len(readings[0]) // 2) >= LEAST_SAMPLES and any(
        map(drift, _samples_of(readings))
    ):
        readings = [own[half:] for own in readings]
    return readings


def _summary(
    readings: Sequence[Reading],
    host_us: float,
    timer: str,
    cache: str,
    clocks: Sequence[Clocks],
    warnings: Sequence[str],
) -> Timing:
    samples = [reading.microseconds for reading in readings]
    typical = sorted(readings, key=lambda reading: reading.microseconds)[len(readings) // 2]
    timing = Timing(
        median_us=median(samples),
        interval_us=median_interval(samples),
        samples_us=[round(sample, 3) for sample in samples],
        host_us=host_us,
        timer=timer,
        cache=cache,
        warnings=list(warnings),
        launches=launches_of(typical.events),
    )
    if typical.warning:
        timing.warnings.append(typical.warning)
    if typical.detour_us:
        timing.warnings.append(
            f"it computes on the host: {typical.detour_us:,.1f} µs between two copies are counted"
        )
    low, high = timing.interval_us
    if change := drift(samples):
        timing.warnings.append(f"not steady: the time moved by {change:+.0%} while it was sampled")
    elif high - low > 0.1 * timing.median_us and not is_tight(samples):
        timing.warnings.append(f"noisy: the median is between {low:,.1f} and {high:,.1f} µs")
    if clocks:
        core, memory = [c.core_mhz for c in clocks], [c.memory_mhz for c in clocks]
        timing.core_mhz, timing.memory_mhz = (min(core), max(core)), (min(memory), max(memory))
        timing.throttled = sorted({reason for reading in clocks for reason in reading.throttled})
    if timing.throttled:
        timing.warnings.append(f"the device was throttled: {', '.join(timing.throttled)}")
    return timing
