"""The best that a device was seen to do, measured once and kept on disk."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from platformdirs import user_cache_path
from pydantic import Field, ValidationError

from hwbench.core.files import replace_file
from hwbench.core.global_state import GlobalState
from hwbench.core.op import Input
from hwbench.results.records import Record
from hwbench.timing.readings import Subject
from hwbench.timing.sampler import Sampler
from hwbench.timing.timers import WallTimer
from hwbench.verify.inputs import generate

_BUDGET_S = 0.05
# A probe that takes this long has shown its rate, and a larger one would only cost time.
_LONG_ENOUGH_US = 10_000

# The ways to do one job, and a size with its jobs.
_Ways = Sequence[Callable[[], object]]
_Rung = tuple[int, Sequence[_Ways]]


class _Measured(Record):
    read_us: dict[int, float] = Field(default_factory=dict)
    copy_us: dict[int, float] = Field(default_factory=dict)
    flop_per_us: dict[str, float] = Field(default_factory=dict)


class Ceilings:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._device = sampler, sampler.device
        identity = f"{self._device.name} {dict(self._device.details)} {torch.__version__}"
        key = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self._path = user_cache_path("hwbench") / f"ceilings-{key}.json"
        try:
            self._measured = _Measured.model_validate_json(self._path.read_bytes())
        except (OSError, ValidationError):
            self._measured = _Measured()
        self._measured_again = False

    def measure_again(self) -> None:
        """Once in a process. Each ceiling keeps the better of its two measurements."""
        if self._measured_again:
            return
        old, self._measured, self._measured_again = self._measured, _Measured(), True
        new = self._curves()
        for before, now in ((old.read_us, new.read_us), (old.copy_us, new.copy_us)):
            now.update({size: min(time, before.get(size, time)) for size, time in now.items()})
        for dtype, rate in old.flop_per_us.items():
            new.flop_per_us[dtype] = max(rate, self._measure_matrix_rate(dtype))
        self._save()

    def memory_us(self, read: int, written: int) -> float:
        """The least time that this much traffic was seen to take, from a cold cache.

        Each written byte is paired with a read one and costs what it does in a copy, which allows
        for the writes that are still in the cache when a kernel ends.
        """
        curves, paired = self._curves(), min(read, written)
        extra_for_writing = _along(curves.copy_us, paired) - _along(curves.read_us, paired)
        unpaired = max(0, written - paired - self._device.cache_bytes)
        return _along(curves.read_us, read + unpaired) + max(0.0, extra_for_writing)

    def bytes_per_us(self) -> float:
        return max(size / time for size, time in self._curves().read_us.items())

    def flop_per_us(self, dtype: str) -> float:
        if dtype not in self._measured.flop_per_us:
            self._measured.flop_per_us[dtype] = self._measure_matrix_rate(dtype)
            self._save()
        return self._measured.flop_per_us[dtype]

    def _curves(self) -> _Measured:
        if not self._measured.copy_us:
            self._measure_curves()
            self._save()
        return self._measured

    def _measure_curves(self) -> None:
        times = self._climbed(self._transfers())
        reads, copies = ({size: both[at] for size, both in times.items()} for at in (0, 1))
        self._measured.read_us, self._measured.copy_us = _rising(reads), _rising(copies)

    def _transfers(self) -> Iterator[_Rung]:
        for size in (1 << power for power in (12, 16, 18, *range(20, 31))):
            if 3 * size > self._device.free_bytes():
                break
            vector = torch.ones(size // 4, dtype=torch.float32, device=self._device.torch_device)
            other = torch.empty_like(vector)
            reads: _Ways = [partial(read, vector) for read in self._device.readers()]
            yield (
                size,
                [reads, [partial(other.copy_, vector), partial(torch.neg, vector, out=other)]],
            )

    def _measure_matrix_rate(self, dtype: str) -> float:
        with GlobalState(self._device.torch_device).in_place():
            torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
            times = self._climbed(self._products("float32" if dtype == "tf32" else dtype))
        return max((2 * side**3 / time for side, (time,) in times.items()), default=0.0)

    def _products(self, dtype: str) -> Iterator[_Rung]:
        device = self._device
        for side in (128, 256, 512, 1024, 2048, 4096, 8192):
            if 64 * side * side > device.free_bytes():
                break
            # Random values, because zeros draw less power and run faster than real data.
            spec = Input((side, side), dtype)
            matrix = generate(spec, "ceiling", device.reference_device).to(device.torch_device)
            yield side, [[partial(torch.mm, matrix, other) for other in (matrix, matrix.T)]]

    def _climbed(self, ladder: Iterator[_Rung]) -> dict[int, list[float]]:
        """The time of each job at each size. A slow profiler gets the rest in one trace."""
        times: dict[int, list[float]] = {}
        left: list[_Rung] = []
        for size, jobs in ladder:
            if left or self._sampler.is_slow:
                left.append((size, jobs))
                wall = WallTimer(self._device.synchronize, self._sampler.clock)
                # Twice, since a first call may compile.
                time = min(seen.microseconds for seen in wall.measure([*map(Subject, jobs[0])] * 2))
            else:
                times[size] = [self._fastest([ways])[0] for ways in jobs]
                time = times[size][0]
            if time > _LONG_ENOUGH_US:
                break
        if left:
            found = iter(self._fastest([ways for _, jobs in left for ways in jobs]))
            times |= {size: [next(found) for _ in jobs] for size, jobs in left}
        return times

    def _fastest(self, jobs: Sequence[_Ways]) -> list[float]:
        subjects = [Subject(way) for ways in jobs for way in ways]
        timings = iter(self._sampler.measure(subjects, "cold", _BUDGET_S, False, slow_traces=1))
        return [min(next(timings).median_us for _ in ways) for ways in jobs]

    def _save(self) -> None:
        # Without a writable cache they are simply measured again next time.
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self._path, self._measured.model_dump_json())


def _rising(times: dict[int, float]) -> dict[int, float]:
    """Moving less never has to take longer."""
    least = list(accumulate(reversed(times.values()), min))
    return dict(zip(times, reversed(least), strict=True))


def _along(curve: dict[int, float], size: int) -> float:
    largest = max(curve)
    return float(np.interp(size, list(curve), list(curve.values()))) * max(1.0, size / largest)
