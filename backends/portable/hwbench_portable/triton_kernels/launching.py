"""What the kernels' launchers share."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import triton

from hwbench import Device

# Triton 3.3, which torch 2.7 brings, has none.
_HAS_DESCRIPTORS = find_spec("triton.tools.tensor_descriptor") is not None


def has_tma(device: Device) -> bool:
    return device.limits["copy_engine"] and _HAS_DESCRIPTORS


def grid_of(device: Device, pieces: int) -> tuple[int]:
    """For a kernel with a grid-stride loop over the pieces of work."""
    return (min(pieces, device.limits["programs"]),)


def warps_for(device: Device, elements: int, per_thread: int) -> int:
    lanes = device.limits["lanes"]
    return min(max(elements // per_thread, lanes), 1024) // lanes


def block_for(device: Device, length: int) -> int:
    """The last axis of a block that holds this many elements."""
    return max(triton.next_power_of_2(length), device.limits["narrowest_block"])


def row_launch(
    device: Device, shape: Sequence[int], tensors_held: int = 1
) -> tuple[tuple[int], dict[str, Any]]:
    """The grid and options for a kernel that holds this many blocks of a row at once."""
    rows, cols = shape
    block = min(block_for(device, cols), device.limits["row_block"] // tensors_held)
    warps = warps_for(device, block * tensors_held, per_thread=16)
    return grid_of(device, rows), {"BLOCK": block, "WHOLE_ROW": cols <= block, "num_warps": warps}
