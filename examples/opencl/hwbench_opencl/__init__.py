"""OpenCL devices. Every pytest run imports this file, so pyopencl is imported late."""

from collections.abc import Callable
from functools import partial
from typing import Any

import hwbench
from hwbench_portable import Chip, simulate

hwbench.require_api(1)

# For Triton kernels under `--mode sim`. OpenCL makes float64 optional, and has no bfloat16 or FP8.
MINIMAL = Chip("minimal", missing_dtypes=("float64", "bfloat16", "float8"))
# For each op: its kernels' names, and their functions in kernels.py.
KERNELS = {
    "rms_norm": {"opencl": "rms_norm"},
    "softmax": {"opencl": "softmax", "unshifted": "unshifted_softmax"},
    "matmul": {"opencl": "matmul"},
}


class OpenCl(hwbench.Backend):
    name = "opencl"
    # Many machines have an OpenCL driver for their CPU, so it runs only when it is named.
    accelerator = False
    languages = ("opencl",)
    targets = (MINIMAL.name,)

    def open(self, index: int | None) -> hwbench.Device:
        from hwbench_opencl.device import OpenClDevice

        return OpenClDevice(index or 0)

    def simulate(self, target: str) -> hwbench.Device:
        return simulate(MINIMAL)


@hwbench.hookimpl
def hwbench_backends() -> list[hwbench.Backend]:
    return [OpenCl()]


@hwbench.hookimpl
def hwbench_kernels(backend: hwbench.Backend) -> list[hwbench.Kernel]:
    if "opencl" not in backend.languages:
        return []
    return [
        # `backend.ops` must not pick the kernel that has known failures.
        hwbench.Kernel(
            op=op, name=name, load=partial(_load, op, function), priority=int(name == "opencl")
        )
        for op, functions in KERNELS.items()
        for name, function in functions.items()
    ]


def _load(op: str, function: str, device: hwbench.Device) -> Callable[..., Any]:
    from hwbench_opencl import kernels

    forward, backward = getattr(kernels, function), getattr(kernels, f"{op}_backward")
    return hwbench.with_backward(partial(forward, device), partial(backward, device))
