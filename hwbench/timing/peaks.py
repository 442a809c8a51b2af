"""The ceilings that a backend gives for its device: stated, or measured with its own kernels."""

import math

from hwbench.core.device import Peaks, Probe
from hwbench.core.phases import Phase, op_code
from hwbench.timing.readings import Subject
from hwbench.timing.sampler import Sampler

_BUDGET_S = 0.1


class BackendCeilings:
    """As `Ceilings`. A rate that the backend does not give is infinite."""

    def __init__(self, sampler: Sampler, peaks: Peaks) -> None:
        self._sampler, self._peaks = sampler, peaks
        self._measured: dict[str, float] = {}

    def measure_again(self) -> None:
        """Only a stated peak is held against a time, and that does not change."""

    def memory_us(self, read: int, written: int) -> float:
        return (read + max(0, written - self._sampler.device.cache_bytes)) / self.bytes_per_us()

    def bytes_per_us(self) -> float:
        return self._rate("memory", self._peaks.gb_per_s, 1e3)

    def flop_per_us(self, dtype: str) -> float:
        return self._rate(dtype, self._peaks.tflop_per_s.get(dtype, math.inf), 1e6)

    def _rate(self, name: str, peak: float | Probe, per_us: float) -> float:
        if not isinstance(peak, Probe):
            return peak * per_us
        if name not in self._measured:
            with op_code(Phase.TIME, f"the backend's {name} probe"):
                (timing,) = self._sampler.measure([Subject(peak.run)], "cold", _BUDGET_S, False)
                if timing.median_us <= 0:
                    raise ValueError("it started no work on the device")
            self._measured[name] = peak.work / timing.median_us
        return self._measured[name]
