"""Launches a kernel on a simulated chip, with no op around it."""

import inspect
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import hwbench
from support import bench

VENDORS = ("cuda", "rocm", "npu")


@contextmanager
def simulated(backend="cuda", **outputs):
    """Tensors that are made within it are on the device."""
    device = bench(backend, "sim", None).device
    with device.observe() as seen, torch.device(device.chip.device_type):
        seen.outputs = outputs
        yield seen


def fault_of(launch, backend="cuda", **outputs):
    with pytest.raises(hwbench.KernelFault) as caught, simulated(backend, **outputs):
        launch()
    return str(caught.value)


def line_of(kernel, text):
    """As a finding names the line of the kernel that holds `text`."""
    lines, first = inspect.getsourcelines(kernel.fn)
    (number,) = [first + at for at, line in enumerate(lines) if text in line]
    return f"{Path(kernel.fn.__code__.co_filename).name}:{number}"
