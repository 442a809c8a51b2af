"""What the runner needs from a device, and the version that suits any accelerator torch knows."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hwbench.core.arithmetic import USUAL, Arithmetic
from hwbench.core.dtypes import DTYPES
from hwbench.core.errors import Unavailable, UsageError, unknown

if TYPE_CHECKING:
    from torch import Tensor

# Assumed where torch does not say. Flushing too much only costs time.
_LARGE_CACHE_BYTES = 256 << 20


def _profile(**options: Any) -> Any:
    # Some releases of torch's profiler log each start and stop to standard error.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    from torch.autograd.profiler import profile

    return profile(**options)


@dataclass(frozen=True)
class Clocks:
    core_mhz: int
    memory_mhz: int
    throttled: tuple[str, ...] = ()


@dataclass(frozen=True)
class Probe:
    """A backend's own kernel for hwbench to time, and the bytes or FLOPs of one `run()`."""

    run: Callable[[], object]
    work: float


@dataclass(frozen=True, kw_only=True)
class Peaks:
    """A device's best rates. Each is a figure from its data sheet, or a probe that measures it."""

    gb_per_s: float | Probe
    tflop_per_s: Mapping[str, float | Probe] = field(default_factory=dict)
    """Of matmuls, by dtype or "tf32"."""

    def __post_init__(self) -> None:
        if not isinstance(self.tflop_per_s, Mapping):
            raise UsageError('tflop_per_s gives a rate for each dtype, as {"float16": 120} does')
        for dtype in self.tflop_per_s:
            if dtype not in (*DTYPES, "tf32"):
                raise unknown("dtype in tflop_per_s", dtype, (*DTYPES, "tf32"))
        for peak in (self.gb_per_s, *self.tflop_per_s.values()):
            figure = peak.work if isinstance(peak, Probe) else peak
            if not (isinstance(figure, Real) and 0 < float(figure) < math.inf):
                raise UsageError(f"a peak, or a probe's work, must be above 0, not {figure!r}")

    def states(self, name: str) -> bool:
        """Whether it has a figure for "memory", or for a dtype."""
        peak = self.gb_per_s if name == "memory" else self.tflop_per_s.get(name)
        return peak is not None and not isinstance(peak, Probe)


@dataclass
class Observation:
    """What a simulator saw during one call of a kernel."""

    outputs: Mapping[str, Tensor] = field(default_factory=dict)
    """Set by the runner once the call returns, so that the simulator can tell who wrote them."""
    unspecified: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Set with `outputs`: the places along each one's last axis that may hold anything."""
    unwritten: list[Tensor] = field(default_factory=list)
    """The runner adds the outputs that it passes in. Nothing has written their storages."""
    most_steps: int | None = None
    """Set by the runner for a case that may be too long to simulate. Past this many programs, or
    loads and stores, the simulator raises `Unavailable`."""
    launches: int = 0
    bytes_loaded: int = 0
    bytes_stored: int = 0
    accesses: int = 0
    """Loads, stores and atomics of blocks or scalars, counted once for each program."""
    uncoalesced_accesses: int = 0
    lanes: int = 0
    """The elements of those blocks, of which `idle_lanes` were masked off."""
    idle_lanes: int = 0
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """Why the chip's compiler did not see a launch. Each is shown once, in the run's summary."""
    builds: list[Mapping[str, Any]] = field(default_factory=list)
    """What the chip's compiler said of each kernel, as the `builds` of a result."""
    variants: int = 1
    """The ways in which a device might make this call, as an autotuner picks. Each is judged."""
    variant: int = 0
    """Set by the runner: which of them this call is."""
    choices: dict[str, str] = field(default_factory=dict)
    """What this variant chose for each device function, in words for a failure's message."""


class Device:
    """A device whose tensors live in host memory and whose calls finish before they return."""

    name: str
    index: int = 0
    torch_device: str = "cpu"
    reference_device: str = "cpu"
    """Where inputs are generated and float64 references computed."""
    cache_bytes: int = 0
    """The last-level cache: four times this is read to flush it. 0 if it is not flushed."""
    stays_warm_s: float = 0.0
    """How long it may idle before its clocks have to be brought up again."""
    arithmetic: Arithmetic = USUAL
    """Where the chip is less exact than bounds assume. Every report shows it."""
    limits: Mapping[str, Any] = {}
    """Launch limits, as data for the kernels."""
    details: Mapping[str, str] = {}
    """Versions and the like, for `doctor` and the result file."""

    def synchronize(self) -> None:
        """Wait for the work on every stream, and raise any error that it met."""

    def free_bytes(self) -> int:
        import psutil

        free = psutil.virtual_memory().available
        # A container sees all of its host's memory, but is killed at its own limit.
        with suppress(OSError, ValueError):
            limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
            free = min(free, limit - psutil.Process().memory_info().rss)
        return free

    @property
    def flushes(self) -> bool:
        """Whether a call that follows `flush_cache` meets a cold cache."""
        return self.cache_bytes > 0

    def flush_cache(self) -> None:
        # By reading: after a write, the kernel would pay to evict our dirty lines.
        self._flush_buffer.sum()

    def clocks(self) -> Clocks | None:
        return None

    def peaks(self) -> Peaks | None:
        """For floors and the roofline, in place of the ceilings that are measured with torch."""
        return None

    def readers(self) -> list[Callable[[Tensor], object]]:
        """Functions that read every byte of a float32 vector. The fastest sets the ceiling."""
        return [lambda vector: vector.sum()]

    def peak_bytes(self, call: Callable[[], object]) -> int | None:
        """The most memory that `call` held at once, of what torch allocated for it."""
        with _profile(profile_memory=True) as profiler:
            call()
        held = peak = 0
        for event in sorted(profiler.kineto_results.events(), key=lambda e: e.start_ns()):
            if event.name() == "[memory]":
                held += event.nbytes()
                peak = max(peak, held)
        return peak

    def load_source(self, path: Path, entry: str) -> Callable[..., None]:
        """A kernel in the device's own language, as `launch(grid, block, arguments, shared_bytes)`.

        Arguments are tensors, NumPy scalars, or None for a null pointer. Raises `UsageError`,
        quoting the compiler, for a file that does not build.
        """
        raise Unavailable(f"{self.name} does not run {path.suffix} files")

    def findings(self) -> Iterable[tuple[str, bool, str]]:
        """Further rows for `doctor`: a part such as a compiler, whether it works, and details."""
        return ()

    @contextmanager
    def emulate(self) -> Iterator[None]:
        """Wraps the loading of a kernel. A simulator answers here what code asks of a device."""
        yield

    @contextmanager
    def observe(self) -> Iterator[Observation | None]:
        """Wraps each untimed call. A simulator raises `KernelFault` here for what it caught."""
        yield None

    @cached_property
    def _flush_buffer(self) -> Tensor:
        import torch

        # As many floats as the cache has bytes.
        return torch.ones(self.cache_bytes, dtype=torch.float32, device=self.torch_device)

    def _send(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """The arguments as the device's kernels take them."""
        return arguments

    def _fetch(self, arguments: Mapping[str, Any], sent: Mapping[str, Any], returned: Any) -> Any:
        """Bring what a kernel did back into `arguments`, and give what it returned as tensors."""
        return returned


def host_judged_as(device: Device) -> Device:
    """For torch code that the device cannot run: the host, under that device's bounds."""
    host = Device()
    host.arithmetic = device.arithmetic
    return host


class NoSuchDevice(Unavailable):
    """There are devices of this kind, but none has the index."""


class TorchDevice(Device):
    """An accelerator with a torch device module, such as `torch.xpu` for the kind "xpu"."""

    stays_warm_s = 2.0
    copy_to_host, copy_from_host = "Memcpy DtoH", "Memcpy HtoD"
    """What `trace` has in the names of such copies."""

    def __init__(self, kind: str, index: int | None) -> None:
        import torch

        self.module = torch.get_device_module(kind)
        self.index = index or 0
        count = self.module.device_count()
        if not 0 <= self.index < count:
            error = NoSuchDevice if count else Unavailable
            raise error(f"there is no device {self.index}: found {count}, numbered from 0")
        self.module.set_device(self.index)
        self.kind = kind
        self.properties = self.module.get_device_properties(self.index)
        self.name = self.properties.name
        self.torch_device = f"{kind}:{self.index}"
        self.cache_bytes = getattr(self.properties, "L2_cache_size", _LARGE_CACHE_BYTES)

    def synchronize(self) -> None:
        self.module.synchronize(self.index)

    def free_bytes(self) -> int:
        cached = self.module.memory_reserved(self.index) - self.module.memory_allocated(self.index)
        return self.module.mem_get_info(self.index)[0] + cached

    def trace(self, work: Callable[[], None]) -> Iterable[tuple[str, int, int]]:
        """Do `work`, and give the name, start and end (ns) of all that ran, on any stream."""
        from torch._C._autograd import DeviceType

        with _profile(use_cpu=False, use_device=self.kind, use_kineto=True) as profiler:
            work()
        return [
            (event.name(), event.start_ns(), event.start_ns() + event.duration_ns())
            for event in profiler.kineto_results.events()
            if event.device_type() != DeviceType.CPU and not event.is_user_annotation()
        ]

    def peak_bytes(self, call: Callable[[], object]) -> int:
        self.module.reset_peak_memory_stats(self.index)
        before = self.module.memory_stats(self.index)["requested_bytes.all.current"]
        call()
        return self.module.memory_stats(self.index)["requested_bytes.all.peak"] - before
