"""The simulated device."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import triton
import triton.language as tl

from hwbench import Device, KernelFault, Observation, Unavailable
from hwbench_portable.chips import Chip
from hwbench_portable.simulator.emulation import Emulation
from hwbench_portable.simulator.interpreter import interpreting
from hwbench_portable.simulator.launches import LAUNCHERS
from hwbench_portable.simulator.monitor import Monitor
from hwbench_portable.simulator.patching import restored


class SimulatedDevice(Device):
    def __init__(self, chip: Chip) -> None:
        self.chip, self.name, self.limits = chip, chip.name, chip.limits
        self.details = {"triton": triton.__version__}
        with suppress(Unavailable):
            if chip.compiler:
                self.details = {**self.details, "compiler": chip.compiler.toolchain().name}
        self.monitor: Monitor | None = None
        """Of the call that is being observed."""
        self._emulation = Emulation(chip, type(self).__module__.partition(".")[0])
        canary(Chip(chip.name))

    def findings(self) -> Iterator[tuple[str, bool, str]]:
        if compiler := self.chip.compiler:
            try:
                compiler.require_working()
            except Unavailable as cause:
                yield "compiler check", False, str(cause)
            else:
                yield "compiler check", True, compiler.toolchain().name

    @contextmanager
    def emulate(self) -> Iterator[None]:
        def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            with self.observe():
                return kernel.run(*args, **kwargs)

        # A file may launch or warm up a kernel as it is imported, and a module as it is built.
        with self._emulation.in_place(), restored(*LAUNCHERS):
            for launcher in () if self.monitor else LAUNCHERS:
                launcher.run = launch
            yield

    @contextmanager
    def observe(self) -> Iterator[Observation | None]:
        if self.monitor:
            yield None
            return
        monitor = self.monitor = Monitor(self.chip, self._emulation.strays)
        try:
            with self._emulation.in_place(), interpreting(monitor), monitor.provenance:
                yield monitor.observation
        finally:
            self.monitor = None
            if monitor.fault:
                raise monitor.fault
        _require_simulated(monitor)


def _require_simulated(monitor: Monitor) -> None:
    for name, output in monitor.observation.outputs.items():
        if not monitor.observation.launches:
            raise NotImplementedError("it launched no Triton kernel, so nothing was simulated")
        if not monitor.provenance.is_simulated(output):
            raise NotImplementedError(f"{name} came from no Triton kernel, so it was not simulated")
    if names := monitor.provenance.torch_arithmetic:
        monitor.note(f"torch ran these on the CPU, outside the simulator: {', '.join(names)}")


@triton.jit
def _square(x: tl.tensor, y: tl.tensor, count: tl.tensor) -> None:
    for at in range(count):
        value = tl.load(x + at)
        tl.store(y + at, value * value)


def canary(chip: Chip) -> None:
    """Refuse a Triton on which bfloat16 or the bounds check has stopped working."""
    x = torch.tensor([1.7, -3.3, 0.011], dtype=torch.bfloat16)
    y, monitor = torch.zeros_like(x), Monitor(chip)
    try:
        with interpreting(monitor):
            _square[(1,)](x, y, len(x) + 1)
        problem = "a load out of bounds went unnoticed"
    except KernelFault:
        if torch.equal(y, x * x):
            return
        problem = "bfloat16 arithmetic is wrong"
    except Exception as error:
        problem = repr(error)
    raise Unavailable(
        f"the simulator does not work with Triton {triton.__version__} ({problem}): "
        "install a release from 3.2 to 3.9"
    )
