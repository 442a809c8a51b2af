"""Compiles a .cu file with CuPy, and launches it on torch's memory and stream."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwbench import Device, Unavailable
from hwbench_cuda.device import CudaDevice

_ELEMENT_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "float"}
_INCLUDE = '#include "common.cuh"'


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


@dataclass(frozen=True)
class Build:
    """One compilation of a kernel. The fields reach the source as macros."""

    op: str
    dtype: torch.dtype
    vector: int
    """Elements in one load."""
    threads: int
    packs: int
    """Loads that a thread keeps in registers. 0 is for rows too long for that."""
    cluster: int = 1
    """Blocks that share a row."""

    def source(self) -> str:
        # The header is pasted in, because CuPy's disk cache would not notice a change to it.
        folder = files("hwbench_cuda.kernels")
        header, body = (
            folder.joinpath(n).read_text("utf-8") for n in ("common.cuh", f"{self.op}.cu")
        )
        return body.replace(_INCLUDE, header)

    def options(self) -> tuple[str, ...]:
        sizes = ("vector", "threads", "packs", "cluster")
        macros = [f"-D{name.upper()}={getattr(self, name)}" for name in sizes]
        return ("-std=c++17", f"-DELEMENT={_ELEMENT_TYPES[self.dtype]}", *macros)


def threads_for(cols: int, elements_a_thread: int) -> int:
    """The least power of two, and at least a warp, that covers a row."""
    return max(32, 1 << (-(-cols // elements_a_thread) - 1).bit_length())


def launch(
    device: Device, build: Build, rows: int, *arguments: Tensor | int | float | None
) -> None:
    """Tensors and None become pointers, an int `long long`, and a float `float`."""
    if rows * build.cluster >= 2**31:
        raise NotImplementedError("needs fewer than 2^31 rows")
    packed = tuple(
        np.float32(a) if isinstance(a, float) else a.data_ptr() if isinstance(a, Tensor) else a or 0
        for a in arguments
    )
    # Entering a device or a stream context costs more Python than the rest of the launch.
    is_current = torch.cuda.current_device() == device.index
    with nullcontext() if is_current else torch.cuda.device(device.index):
        stream = cupy_stream(torch.cuda.current_stream(device.index))
        kernel = _compiled(build, device.index)
        kernel((rows * build.cluster,), (build.threads,), packed, stream=stream)


@cache
def _compiled(build: Build, device_index: int) -> Callable[..., None]:
    import cupy

    return cupy.RawKernel(build.source(), build.op, options=build.options()).kernel


@cache
def cupy_stream(stream: torch.cuda.Stream) -> Any:
    import cupy

    return cupy.cuda.Stream.from_external(stream)
