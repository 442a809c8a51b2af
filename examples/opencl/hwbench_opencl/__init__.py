"""OpenCL devices. Every pytest run imports this file, so pyopencl is imported late."""

from collections.abc import Callable
from functools import partial
from typing import Any

import hwbench

hwbench.require_api(1)


class OpenCl(hwbench.Backend):
    name = "opencl"
    # Many machines have an OpenCL driver for their CPU, so it runs only when it is named.
    accelerator = False
    languages = ("opencl",)

    def open(self, index: int | None) -> hwbench.Device:
        from hwbench_opencl.device import OpenClDevice

        return OpenClDevice(index or 0)


@hwbench.hookimpl
def hwbench_backends() -> list[hwbench.Backend]:
    return [OpenCl()]


@hwbench.hookimpl
def hwbench_kernels(backend: hwbench.Backend) -> list[hwbench.Kernel]:
    ops = ("rms_norm", "softmax", "matmul") if "opencl" in backend.languages else ()
    return [hwbench.Kernel(op=op, name="opencl", load=partial(_load, op)) for op in ops]


def _load(op: str, device: hwbench.Device) -> Callable[..., Any]:
    from hwbench_opencl import kernels

    return partial(getattr(kernels, op), device)
