"""The simulated AMD device: Triton's simulator, and HIP kernels run lane by lane."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hwbench import Unavailable, UsageError
from hwbench_portable.simulator.device import SimulatedDevice
from hwbench_portable.simulator.monitor import Monitor
from hwbench_portable.simulator.stream_races import whole
from hwbench_rocm.programs import Argument, HipDevice, HipProgram, Sides
from hwbench_rocm.simulator import host
from hwbench_rocm.simulator.chips import chip
from hwbench_rocm.simulator.code_objects import compile_for_chip, require_cross_compiler
from hwbench_rocm.simulator.compilers import CxxError
from hwbench_rocm.simulator.faults import Fault
from hwbench_rocm.simulator.records import Outcome
from hwbench_rocm.simulator.runs import Runs
from hwbench_rocm.targets import MOST_THREADS, Target


@dataclass(frozen=True)
class _Built:
    kernel: host.HostKernel
    figures: dict[str, Any] | Unavailable
    """Of its code object, or why there is none."""


class SimulatedRocm(SimulatedDevice, HipDevice):
    def __init__(self, target: Target) -> None:
        super().__init__(chip(target))
        self.target = target
        self._built: dict[HipProgram, _Built] = {}

    def require_compiler(self) -> None:
        host.require_host()

    def findings(self) -> Iterator[tuple[str, bool, str]]:
        yield from super().findings()
        for what, find in (
            ("HIP on this CPU", lambda: host.require_host().compiler),
            ("HIP for the chip", lambda: require_cross_compiler(self.target)),
        ):
            try:
                yield what, True, find().name
            except Unavailable as cause:
                yield what, False, str(cause)

    def build(self, program: HipProgram) -> _Built:
        if program not in self._built:
            figures: dict[str, Any] | Unavailable
            try:
                try:
                    figures = compile_for_chip(program, self.target)
                except Unavailable as cause:
                    figures = cause
                self._built[program] = _Built(host.HostKernel(program, self.target), figures)
            except CxxError as error:
                raise UsageError(
                    f"{program.path.name} does not compile for {self.name} with the simulator's "
                    f"HIP headers: {error}"
                ) from None
        return self._built[program]

    def start(
        self,
        program: HipProgram,
        grid: Sides,
        block: Sides,
        arguments: Sequence[Argument],
        lds: int,
    ) -> None:
        built, monitor = self.build(program), self.monitor or Monitor(self.chip)
        tensors = {f"argument {n}": a for n, a in enumerate(arguments, 1) if isinstance(a, Tensor)}
        monitor.launch(program.entry, grid, tensors)
        self._require_room(monitor, built, math.prod(block), lds)
        runs = Runs(built.kernel, grid, block, arguments, lds)
        run = runs.judged()

        monitor.observation.bytes_loaded += run.bytes_loaded
        monitor.observation.bytes_stored += run.bytes_stored
        for tensor in runs.stored:
            monitor.provenance.stored(tensor)
        if run.outcome == Outcome.UNSUPPORTED:
            raise NotImplementedError(f"{program.entry} {run.message.decode()}")
        if run.outcome != Outcome.FINISHED:
            monitor.fail(str(Fault(runs, run)))
        stored = {id(tensor) for tensor in runs.stored}
        monitor.stream_races.work(
            lambda: (
                whole(tensor, "stores" if id(tensor) in stored else "loads", program.entry)
                for tensor in tensors.values()
                if tensor.numel()
            )
        )

    def _require_room(self, monitor: Monitor, built: _Built, threads: int, lds: int) -> None:
        most_threads = MOST_THREADS
        if isinstance(built.figures, Unavailable):
            monitor.unchecked(built.figures)
        else:
            lds += built.figures["shared_bytes"]
            build = {**built.figures, "shared_bytes": lds}
            most_threads = build.pop("most_threads")
            monitor.built(build)
        if threads > most_threads:
            monitor.fail(f"has {threads} threads, and __launch_bounds__({most_threads})")
        if lds > (most := self.target.lds_bytes):
            monitor.fail(f"needs {lds} bytes of LDS, and {self.name} has {most}")
