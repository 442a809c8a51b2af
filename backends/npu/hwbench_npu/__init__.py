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
        if find_spec("torch_npu") is None:
            missing = "torch_npu is not installed: install CANN and hwbench-kernels[npu]"
            raise hwbench.Unavailable(missing)
        try:
            torch_npu = import_module("torch_npu")
        except Exception as error:
            cause = " ".join(str(error).split())
            raise hwbench.Unavailable(
                f"torch_npu does not load ({cause}): install CANN and source its set_env.sh"
            ) from error
        if not torch_npu.npu.is_available():
            raise hwbench.Unavailable("torch_npu finds no NPU: check the driver with npu-smi info")
        from hwbench_npu.device import NpuDevice

        return NpuDevice(_index_from_environment() if index is None else index)

    def simulate(self, target: str) -> hwbench.Device:
        return hwbench_portable.simulate(chip(target))


def _index_from_environment() -> int:
    text = os.environ.get(_DEVICE_VARIABLE, "").strip() or "0"
    try:
        return int(text)
    except ValueError:
        raise hwbench.UsageError(f"{_DEVICE_VARIABLE} must be an integer, not {text!r}") from None


@hwbench.hookimpl
def hwbench_backends() -> list[hwbench.Backend]:
    return [Npu()]
