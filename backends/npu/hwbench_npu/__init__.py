"""Ascend NPUs, through torch_npu and triton-ascend."""

import os
from collections.abc import Iterator

import hwbench
import hwbench_portable
from hwbench_npu.chips import VECTOR_CORES, chip
from hwbench_npu.stack import triton_findings, why_no_npu

_DEVICE_VARIABLE = "TILE_FWK_DEVICE_ID"


class Npu(hwbench.Backend):
    name = "npu"
    languages = ("torch", "triton")
    targets = tuple(VECTOR_CORES)

    def open(self, index: int | None) -> hwbench.Device:
        absent = why_no_npu()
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

    def findings(self) -> Iterator[tuple[str, bool, str]]:
        return triton_findings()

    def simulate(self, target: str) -> hwbench.Device:
        return hwbench_portable.simulate(chip(target))


@hwbench.hookimpl
def hwbench_backends() -> list[hwbench.Backend]:
    return [Npu()]
