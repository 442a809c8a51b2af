"""Ascend NPUs, through torch_npu and triton-ascend."""

import os
from importlib import import_module
from importlib.util import find_spec

import hwbench
import hwbench_portable
from hwbench_npu.chips import VECTOR_CORES, chip

_DEVICE_VARIABLE = "TILE_FWK_DEVICE_ID"


class Npu(hwbench.Backend):
    name = "npu"
    languages = ("torch", "triton")
    targets = tuple(VECTOR_CORES)

    def open(self, index: int | None) -> hwbench.Device:
        absent = _why_absent()
        if index is None:
            text = os.environ.get(_DEVICE_VARIABLE, "").strip() or "0"
            if not text.removeprefix("-").isdecimal():
                # Without an NPU, a stray value must not stop a run that is looking for any device.
                error = hwbench.Unavailable if absent else hwbench.UsageError
                raise error(f"{_DEVICE_VARIABLE} must be an integer, not {text!r}")
            index = int(text)
        if absent:
            raise hwbench.Unavailable(absent)
        from hwbench_npu.device import NpuDevice

        return NpuDevice(index)

    def simulate(self, target: str) -> hwbench.Device:
        return hwbench_portable.simulate(chip(target))


def _why_absent() -> str | None:
    if find_spec("torch_npu") is None:
        return "torch_npu is not installed: install CANN and hwbench-kernels[npu]"
    try:
        torch_npu = import_module("torch_npu")
    except Exception as error:
        cause = " ".join(str(error).split())
        return f"torch_npu does not load ({cause}): install CANN and source its set_env.sh"
    if not torch_npu.npu.is_available():
        return "torch_npu finds no NPU: check the driver with npu-smi info"
    return None


@hwbench.hookimpl
def hwbench_backends() -> list[hwbench.Backend]:
    return [Npu()]
