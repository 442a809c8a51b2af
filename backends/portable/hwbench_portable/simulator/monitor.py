"""Holds a kernel's launches, loads and stores against the chip's rules, and counts them."""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from hwbench import KernelFault, Observation, Unavailable
from hwbench_portable.chips import Chip, MissingDtype
from hwbench_portable.compiler import Rejected
from hwbench_portable.simulator.provenance import Provenance
from hwbench_portable.simulator.strays import HostTensors
from hwbench_portable.simulator.stream_races import StreamRaces
from hwbench_portable.simulator.streams import Streams
from hwbench_portable.simulator.undefined import Undefined

_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "debug")
# What the engine's accesses count as, against `Observation.most_steps`.
_LEAST_STEP, _LANES_IN_A_STEP = 0.5, 16384
_DEFAULT_WARPS = 4


@dataclass(frozen=True)
class Span:
    """The addresses from a tensor's first element to just past its last."""

    name: str
    tensor: Tensor
    start: int
    end: int

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> "Span":
        last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        length = (last + 1) * tensor.element_size() if tensor.numel() else 0
        return cls(name, tensor, tensor.data_ptr(), tensor.data_ptr() + length)


class Monitor:
    def __init__(self, chip: Chip, strays: HostTensors | None = None) -> None:
        self.chip, self._strays = chip, strays or HostTensors(Streams())
        self.streams = self._strays.streams
        self.streams.start_call()
        self.streams.in_use |= self._strays.has_pinned
        self.stream_races = StreamRaces(self._strays, self._refuse)
        self.observation = Observation()
        self.undefined = Undefined(self.observation.unwritten)
        self.provenance = Provenance(self.undefined, self.stream_races)
        self.find_store: Callable[[int], str | None] = lambda address: None
        """The line and the program that last stored to an address, in the last Triton launch."""
        self.fault: KernelFault | Unavailable | None = None
        """Kept, because the kernel's Python half may catch the exception and carry on."""
        self._kernel, self._warps = "", _DEFAULT_WARPS
        self._steps = 0.0
        self._all_checked = True

    def note(self, text: str) -> None:
        if text not in self.observation.notes:
            self.observation.notes.append(text)

    def launch(
        self,
        kernel: str,
        grid: Sequence[int],
        tensors: Mapping[str, Tensor],
        by_engine: bool = False,
        warps: int | None = None,
    ) -> None:
        """Only the engine runs programs side by side, and follows undefined values."""
        self._kernel, self._warps, chip = kernel, warps or _DEFAULT_WARPS, self.chip
        self.observation.launches += 1
        if chip.max_programs and math.prod(grid) > chip.max_programs:
            self.fail(
                f"launches {math.prod(grid)} programs, "
                f"and the grid limit of {chip.name} is {chip.max_programs}"
            )
        for axis, (side, limit) in enumerate(zip(grid, chip.max_grid, strict=False)):
            if side > limit:
                self.fail(
                    f"has {side} programs along axis {axis}, "
                    f"and the grid limit of {chip.name} there is {limit}"
                )
        self._require_patience(math.prod(grid) / (_LANES_IN_A_STEP if by_engine else 1))
        for name, tensor in tensors.items():
            if self._strays.is_out_of_reach(tensor) and tensor.numel():
                self.fail(f"cannot reach {name}, which is on the CPU: move it to the device")
            self.provenance.passed(tensor)
            if not by_engine:
                self.undefined.forget(tensor)

    def spans_warps(self, lanes: int) -> bool:
        """Whether this launch shares a block of that many lanes among several warps."""
        return self._warps > 1 and lanes > self.chip.limits["lanes"]

    def spend(self, lanes: int) -> None:
        """For an access that the engine makes with this many lanes at once."""
        self._steps += _LEAST_STEP + lanes / _LANES_IN_A_STEP
        self._require_patience(self._steps)

    def require_finished_outputs(self) -> None:
        self.stream_races.require_joined(self.observation.outputs)
        for name, output in self.observation.outputs.items():
            if output in self._strays:
                self._refuse(f"returns {name} on the CPU: leave it on the device")
            unspecified = self.observation.unspecified.get(name, ())
            if found := self.undefined.first_in(name, output, unspecified):
                self._refuse(found)

    def _require_patience(self, steps: float) -> None:
        if steps > (self.observation.most_steps or steps):
            self.fault = self.fault or Unavailable(
                "too long to simulate, so only its grid was checked; any other length runs in full"
            )
            raise self.fault

    def compiler_check(
        self, describe: Callable[[], Mapping[str, Any]], configuration: str
    ) -> Mapping[str, Any] | None:
        """What the chip's compiler said of the launch, if it saw it."""
        try:
            if (compiler := self.chip.compiler) is None:
                raise Unavailable(f"the target {self.chip.name} has no compiler")
            # First, so that nothing is described for a compiler that is not there.
            compiler.toolchain()
            self.built(build := {**compiler.check(describe()), "configuration": configuration})
        except Rejected as rejection:
            self.fault = self.fault or rejection
            raise
        except Unavailable as cause:
            self.unchecked(cause)
            return None
        return build

    def built(self, build: Mapping[str, Any]) -> None:
        if self._all_checked and build not in self.observation.builds:
            self.observation.builds.append(build)

    def unchecked(self, cause: Unavailable) -> None:
        """A result has builds only if the compiler saw all of its launches."""
        if str(cause) not in self.observation.unchecked:
            self.observation.unchecked.append(str(cause))
        self._all_checked = False
        self.observation.builds.clear()

    def launch_options(self, names: Iterable[str]) -> None:
        """For a launch that no compiler saw."""
        for name in sorted(set(names).difference(_LAUNCH_OPTIONS)):
            if meant := difflib.get_close_matches(name, _LAUNCH_OPTIONS, n=1, cutoff=0.85):
                raise TypeError(f"Triton has no launch option {name}. Did you mean {meant[0]}?")
            self.note(f"the launch option {name} was not checked: a device refuses unknown ones")

    def use_dtype(self, name: str) -> None:
        if name.startswith(self.chip.missing_dtypes):
            spelled = name.replace("fp", "float").replace("bf16", "bfloat16")
            lacks = f"{self._kernel} uses {spelled}, which {self.chip.name} does not have"
            self.fault = self.fault or MissingDtype(lacks)
            raise self.fault

    def fail(self, what: str) -> NoReturn:
        self._refuse(f"{self._kernel} {what}")

    def _refuse(self, reason: str) -> NoReturn:
        self.fault = self.fault or KernelFault(reason)
        raise self.fault
