"""What the Triton and the native swin_stage kernels share: checks, outputs and the windows."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import aligned, decline_gradients, require

_WEIGHTS = {
    "attn_norm": (64,),
    "w_qk": (64, 64),
    "w_v": (64, 64),
    "bias": (2, 64, 96),
    "w_out": (64, 64),
    "mlp_norm": (64,),
    "w1": (64, 256),
    "w2": (256, 64),
    "w_merge": (256, 96),
    "w_filter": (64, 12),
}
# Offsets are 32-bit. This still takes 7680×4320.
_MOST_PIXELS = 2**31 // 64


class Stage(NamedTuple):
    inputs: list[Tensor]
    """Dense, aligned, and in the order of the op's arguments."""
    outputs: tuple[Tensor, ...]
    geometry: tuple[int, int, int, int]
    """Height, width and the two shifts."""
    windows: int


def prepare(
    device: Device, x: Tensor, colour: Tensor, shift: tuple[int, int], weights: Mapping[str, Tensor]
) -> Stage:
    if x.dim() != 3 or x.shape[0] % 2 or x.shape[1] % 2:
        raise ValueError(f"x must be [height, width, 64] with even sides, not {list(x.shape)}")
    if len(shift) != 2 or any(by not in (0, 2, 4, 6) for by in shift):
        raise ValueError(f"shift must be two of 0, 2, 4 and 6, not {shift}")
    (height, width, _), (shift_y, shift_x) = x.shape, map(int, shift)
    expected = [(x, (height, width, 64)), (colour, (height, width, 4))]
    expected += [(weights[name], shape) for name, shape in _WEIGHTS.items()]  # type: ignore[misc]
    require(device, *expected)
    inputs = [tensor for tensor, _ in expected]
    decline_gradients(*inputs)
    if x.dtype != torch.float16 or height * width > _MOST_PIXELS:
        raise NotImplementedError("needs float16, and at most 2^25 pixels")
    full, halved = (height, width), (height // 2, width // 2)
    shapes = [(*full, 64), (*halved, 96), (*full, 4), (*full, 4), (*halved, 4)]
    return Stage(
        [aligned(tensor) for tensor in inputs],
        tuple(x.new_empty(shape) for shape in shapes),
        (height, width, shift_y, shift_x),
        (height + shift_y + 7) // 8 * ((width + shift_x + 7) // 8),
    )
