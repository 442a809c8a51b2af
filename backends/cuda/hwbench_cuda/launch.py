"""Compiles a .cu file with CuPy, and launches it on torch's memory and stream."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwbench import Device, Unavailable
from hwbench_cuda.device import CudaDevice
from hwbench_portable.compiler import cached_build

LARGEST_CLUSTER = 8
# The last two are those that CuPy adds.
SM_90A_OPTIONS = ("-arch=sm_90a", "-ftz=true", "--device-as-default-execution-space")
_ELEMENT_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "float"}
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_DEFAULT_SHARED_BYTES = 48 * 1024


def import_cupy() -> None:
    try:
        import cupy  # noqa: F401
    except Exception as error:
        extra = f"cuda{str(torch.version.cuda).partition('.')[0]}"
        cause = " ".join(str(error).split())[:200]
        raise Unavailable(
            f"CuPy does not load ({cause}): install hwbench-kernels[{extra}]"
        ) from None


def require_cupy(device: Device) -> None:
    import_cupy()
    if not isinstance(device, CudaDevice) or device.capability < (8, 0):
        raise Unavailable("the CUDA C++ kernels need sm_80 or later")


def require_hopper(device: Device) -> None:
    if not isinstance(device, CudaDevice) or device.capability != (9, 0):
        raise Unavailable("this CUDA C++ kernel needs sm_90")


@dataclass(frozen=True)
class Program:
    """One compilation of the kernel `entry`, which lies in the file of that name."""

    entry: str
    macros: tuple[tuple[str, int | str], ...] = ()
    wgmma: str = ""
    """The source of its wgmma instructions. With any, it is built for Hopper alone."""

    @classmethod
    def of(cls, entry: str, wgmma: str = "", **macros: int | str) -> "Program":
        named = ((n.upper(), int(v) if isinstance(v, bool) else v) for n, v in macros.items())
        return cls(entry, tuple(named), wgmma)

    def source(self) -> str:
        return self.wgmma + _with_headers(f"{self.entry}.cu", set())

    def options(self) -> tuple[str, ...]:
        return ("-std=c++17", *(f"-D{name}={value}" for name, value in self.macros))


def _with_headers(name: str, seen: set[str]) -> str:
    """Each header is pasted in once, because CuPy's disk cache would not notice a change to it."""
    if name in seen:
        return ""
    seen.add(name)
    package, _, file = name.rpartition("/")
    text = files(package or "hwbench_cuda.kernels").joinpath(file).read_text("utf-8")
    return _INCLUDE.sub(lambda line: _with_headers(line[1], seen), text)


def run(
    device: Device,
    program: Program,
    grid: Sequence[int],
    threads: int,
    *arguments: Tensor | int | float | np.ndarray | np.generic | None,
    shared_bytes: int = 0,
) -> None:
    """Tensors and None become pointers, an int `long long`, and a float `float`.

    A NumPy array of one record is passed by value.
    """
    # Entering a device or a stream context costs more Python than the rest of the launch.
    is_current = torch.cuda.current_device() == device.index
    with nullcontext() if is_current else torch.cuda.device(device.index):
        stream = cupy_stream(torch.cuda.current_stream(device.index))
        kernel = _compiled(program, device.index)
        if _DEFAULT_SHARED_BYTES < shared_bytes > kernel.max_dynamic_shared_size_bytes:
            kernel.max_dynamic_shared_size_bytes = shared_bytes
        packed = tuple(map(_packed, arguments))
        kernel.kernel(tuple(grid), (threads,), packed, shared_mem=shared_bytes, stream=stream)


def _packed(argument: object) -> object:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return np.float32(argument)
    return 0 if argument is None else argument


@cache
def _compiled(program: Program, device_index: int) -> Any:
    import cupy

    if program.wgmma:
        return cupy.RawModule(path=str(_cubin_for_sm_90a(program))).get_function(program.entry)
    return cupy.RawKernel(program.source(), program.entry, options=program.options())


def _cubin_for_sm_90a(program: Program) -> Path:
    """CuPy's own compiler asks for sm_90, which lacks wgmma."""
    from cupy.cuda import nvrtc

    source, options = program.source(), (*program.options(), *SM_90A_OPTIONS)

    def build(path: Path) -> None:
        handle = nvrtc.createProgram(source, f"{program.entry}.cu", (), ())
        try:
            nvrtc.compileProgram(handle, options)
            path.write_bytes(nvrtc.getCUBIN(handle))
        except nvrtc.NVRTCError as error:
            raise RuntimeError(nvrtc.getProgramLog(handle)) from error
        finally:
            nvrtc.destroyProgram(handle)

    return cached_build("cubins", (nvrtc.getVersion(), source, options), ".cubin", build)


@dataclass(frozen=True)
class _ForeignStream:
    """The CUDA stream protocol, which torch's streams have only from 2.10."""

    stream: torch.cuda.Stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream.cuda_stream


@cache
def cupy_stream(stream: torch.cuda.Stream) -> Any:
    import cupy

    return cupy.cuda.Stream.from_external(_ForeignStream(stream))


@dataclass(frozen=True)
class RowBuild:
    """One compilation of a row kernel. The fields reach the source as macros."""

    op: str
    dtype: torch.dtype
    vector: int
    """Elements in one load."""
    threads: int
    packs: int
    """Loads that a thread keeps in registers. 0 is for rows too long for that."""
    cluster: int = 1
    """Blocks that share a row."""

    @cached_property
    def program(self) -> Program:
        sizes = ((n.upper(), getattr(self, n)) for n in ("vector", "threads", "packs", "cluster"))
        return Program(self.op, (("ELEMENT", _ELEMENT_TYPES[self.dtype]), *sizes))


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def threads_for(cols: int, elements_a_thread: int) -> int:
    """The least power of two, and at least a warp, that covers a row."""
    return max(32, 1 << (ceil_div(cols, elements_a_thread) - 1).bit_length())


def launch(
    device: Device, build: RowBuild, rows: int, *arguments: Tensor | int | float | None
) -> None:
    if rows * build.cluster >= 2**31:
        raise NotImplementedError("needs fewer than 2^31 rows")
    run(device, build.program, (rows * build.cluster,), build.threads, *arguments)
