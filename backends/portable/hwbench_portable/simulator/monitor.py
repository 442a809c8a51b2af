"""Holds a kernel's launches, loads and stores against the chip's rules, and counts them."""

import difflib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hwbench import KernelFault, Observation, Unavailable
from hwbench_portable.chips import Chip, MissingDtype
from hwbench_portable.compiler import Rejected
from hwbench_portable.simulator.provenance import Provenance

_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "debug")


@dataclass(frozen=True)
class _Extent:
    """The addresses from a tensor's first element to just past its last."""

    name: str
    tensor: Tensor
    start: int
    end: int


class Monitor:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.observation = Observation()
        self.provenance = Provenance()
        self.fault: KernelFault | Unavailable | None = None
        """Kept, because the kernel's Python half may catch the exception and carry on."""
        self._kernel = ""
        self._accesses = 0
        self._all_checked = True
        self._missing_dtypes = chip.missing_dtypes
        self.extents: list[_Extent] = []
        """Of the last launch's tensors, in their order."""

    def note(self, text: str) -> None:
        if text not in self.observation.notes:
            self.observation.notes.append(text)

    def launch(self, kernel: str, grid: Sequence[int], tensors: Mapping[str, Tensor]) -> None:
        self._kernel, chip = kernel, self.chip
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
        self._require_patience(math.prod(grid))
        self.extents = []
        for name, tensor in tensors.items():
            self.provenance.passed(tensor)
            last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            length = (last + 1) * tensor.element_size() if tensor.numel() else 0
            self.extents.append(
                _Extent(name, tensor, tensor.data_ptr(), tensor.data_ptr() + length)
            )

    def _require_patience(self, steps: int) -> None:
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

    @contextmanager
    def any_dtype(self) -> Iterator[None]:
        self._missing_dtypes = ()
        try:
            yield
        finally:
            self._missing_dtypes = self.chip.missing_dtypes

    def use_dtype(self, name: str) -> None:
        if name.startswith(self._missing_dtypes):
            spelled = name.replace("fp", "float").replace("bf16", "bfloat16")
            lacks = f"{self._kernel} uses {spelled}, which {self.chip.name} does not have"
            self.fault = self.fault or MissingDtype(lacks)
            raise self.fault
        if name.startswith("fp8"):
            raise NotImplementedError("Triton's interpreter does not convert FP8 correctly")

    def access(
        self,
        addresses: NDArray[np.uint64],
        itemsize: int,
        loads: bool,
        stores: bool,
        program: Sequence[int],
    ) -> None:
        self._accesses += 1
        self._require_patience(self._accesses)
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max()) + itemsize
        touched = [extent for extent in self.extents if extent.start <= low and high <= extent.end]
        if not touched:
            # One access may still span several tensors, through a `tl.where` on pointers.
            inside = [
                (addresses >= e.start) & (addresses + itemsize <= e.end) for e in self.extents
            ]
            outside = addresses[~np.any(inside, axis=0)] if inside else addresses
            if outside.size:
                self._out_of_bounds(int(outside[0]), "stores" if stores else "loads", program)
            touched = [e for e, hit in zip(self.extents, inside, strict=True) if hit.any()]
        self.observation.bytes_loaded += loads * addresses.size * itemsize
        self.observation.bytes_stored += stores * addresses.size * itemsize
        for extent in touched if stores else ():
            self.provenance.stored(extent.tensor)

    def _out_of_bounds(self, address: int, verb: str, program: Sequence[int]) -> NoReturn:
        where = f"{verb} out of bounds in program {tuple(program)}"
        if not self.extents:
            self.fail(f"{where}: it was given no tensor")
        near = min(self.extents, key=lambda e: max(e.start - address, address - e.end))
        size = near.tensor.element_size()
        self.fail(
            f"{where}: offset {(address - near.start) // size} from {near.name}, the nearest "
            f"tensor, whose offsets run from 0 to {(near.end - near.start) // size - 1}"
        )

    def fail(self, what: str) -> NoReturn:
        self.fault = self.fault or KernelFault(f"{self._kernel} {what}")
        raise self.fault
