"""Warms a device up, controls its cache, and samples until the median is known."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import median

from hwbench.core.device import Clocks, Device
from hwbench.results.records import Timing
from hwbench.timing.launches import launches_of
from hwbench.timing.stopping import LEAST_SAMPLES, drift, is_tight, median_interval
from hwbench.timing.timers import Reading, Subject, Timer, TimerUnavailable, timers_for

BUDGET_S = 0.5
SETTLE_S = 0.25
_WARM_UP_ROUNDS = 5
_FIRST_BATCH = 20
_MOST_SAMPLES = 500
_TIMER_TRIES = 3


class Sampler:
    def __init__(self, device: Device, clock: Callable[[], float] = time.perf_counter) -> None:
        self.device, self.clock = device, clock
        self._last_busy = -math.inf

    @cached_property
    def timers(self) -> list[Timer]:
        return timers_for(self.device)

    def measure(
        self,
        subjects: Sequence[Subject],
        cache: str = "cold",
        budget_s: float = BUDGET_S,
        settle: bool = True,
    ) -> list[Timing]:
        """One timing for each subject. They take turns, so that drift touches all alike."""
        calls = [self._with_cache(subject, cache) for subject in subjects]
        if cache == "cold" and not self.device.cache_bytes:
            cache = "unflushed"
        host_us, round_s = self._warm_up(calls, settle)
        warnings = []
        for timer in self.timers:
            try:
                readings, clocks = self._sample(timer, calls, budget_s * len(calls), round_s)
                break
            except TimerUnavailable as error:
                warnings.append(f"the {timer.name} did not work ({error}): this time is coarser")
        else:
            raise TimerUnavailable("; ".join(warnings))
        self._last_busy = self.clock()
        return [
            _summary(own, median(host), timer.name, cache, clocks, warnings)
            for own, host in zip(readings, host_us, strict=True)
        ]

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
        self, timer: Timer, calls: Sequence[Subject], budget_s: float, round_s: float
    ) -> tuple[list[list[Reading]], list[Clocks]]:
        deadline = self.clock() + budget_s
        readings: list[list[Reading]] = [[] for _ in calls]
        clocks = []
        while True:
            affordable = int((deadline - self.clock()) / max(round_s, 1e-6))
            rounds = max(5, min(max(_FIRST_BATCH, len(readings[0])), affordable))
            batch = _patiently(timer, [*calls] * rounds)
            for turn, own in enumerate(readings):
                own += batch[turn :: len(calls)]
            if now := self.device.clocks():
                clocks.append(now)
            samples = [[reading.microseconds for reading in own] for own in readings]
            count = len(samples[0])
            if self.clock() >= deadline:
                return readings, clocks
            if any(map(drift, samples)):
                readings = [own[count // 2 :] for own in readings]
            elif count >= _MOST_SAMPLES or (count >= LEAST_SAMPLES and all(map(is_tight, samples))):
                return readings, clocks


def _patiently(timer: Timer, calls: Sequence[Subject]) -> list[Reading]:
    """A profiler now and then drops a record, which is no reason to give it up."""
    for _ in range(_TIMER_TRIES - 1):
        try:
            return timer.measure(calls)
        except TimerUnavailable:
            continue
    return timer.measure(calls)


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
