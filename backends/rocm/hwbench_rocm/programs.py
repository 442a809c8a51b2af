"""A HIP kernel and its launch, the same for a device and for the simulator."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import hwbench_portable
from hwbench import Device, KernelFault
from hwbench_rocm.targets import MOST_THREADS, MOST_THREADS_A_SIDE, Target

Argument = Tensor | np.generic | None
Sides = tuple[int, int, int]
ELEMENT_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "float"}


@dataclass(frozen=True)
class HipProgram:
    """One compilation of one `__global__` function."""

    path: Path
    entry: str
    macros: tuple[str, ...] = ()
    include_folders: tuple[Path, ...] = ()

    def options(self) -> list[str]:
        folders = self.path.parent, *self.include_folders
        return ["-std=c++17", *(f"-I{folder}" for folder in folders), *self.macros]


def own_program(op: str, **macros: object) -> HipProgram:
    """The function `op` in kernels/`op`.hip."""
    defined = tuple(f"-D{name}={value}" for name, value in macros.items())
    shared_headers = Path(hwbench_portable.__file__).parent
    return HipProgram(
        Path(__file__).parent / "kernels" / f"{op}.hip", op, defined, (shared_headers,)
    )


def packed(argument: Argument) -> bytes:
    if isinstance(argument, np.generic):
        return argument.tobytes()
    return np.uint64(0 if argument is None else argument.data_ptr()).tobytes()


class HipDevice(Device, ABC):
    target: Target

    @abstractmethod
    def require_compiler(self) -> None:
        """Raises `Unavailable` with what to install."""

    @abstractmethod
    def build(self, program: HipProgram) -> object:
        """Cached. Raises `UsageError`, quoting the compiler, if it does not compile."""

    @abstractmethod
    def start(
        self,
        program: HipProgram,
        grid: Sides,
        block: Sides,
        arguments: Sequence[Argument],
        lds: int,
    ) -> None: ...

    def launch(
        self,
        program: HipProgram,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[Argument],
        shared_bytes: int = 0,
    ) -> None:
        grid, block = _sides(grid), _sides(block)
        if min(*grid, *block) < 1 or math.prod(block) > MOST_THREADS:
            raise KernelFault(
                f"{program.entry} has grid {grid} and block {block}: no side may be empty, "
                f"and a block has at most {MOST_THREADS} threads"
            )
        if any(g * b > MOST_THREADS_A_SIDE for g, b in zip(grid, block, strict=True)):
            raise KernelFault(f"{program.entry} has 2^32 or more threads along a side of its grid")
        self.start(program, grid, block, arguments, shared_bytes)

    def load_source(self, path: Path, entry: str) -> Callable[..., None]:
        if path.suffix.lower() != ".hip":
            return super().load_source(path, entry)
        self.require_compiler()
        program = HipProgram(path.resolve(), entry)
        self.build(program)

        def launch(
            grid: Sequence[int],
            block: Sequence[int],
            arguments: Sequence[Argument],
            shared_bytes: int = 0,
        ) -> None:
            self.require_parameters(program, arguments)
            self.launch(program, grid, block, arguments, shared_bytes)

        return launch

    def require_parameters(self, program: HipProgram, arguments: Sequence[Argument]) -> None:
        """For a user's entry point, where `start` takes its arguments on trust."""


def _sides(given: Sequence[int]) -> Sides:
    x, y, z = (*given, 1, 1)[:3]
    return x, y, z
