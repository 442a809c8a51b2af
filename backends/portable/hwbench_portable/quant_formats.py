"""ggml's block formats as the kernels see them. The codebooks come from the `gguf` package."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from gguf import quants
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import NothingToLaunch, require_indices


@dataclass(frozen=True)
class BlockFormat:
    name: str
    block_values: int
    block_bytes: int
    scale_values: int
    """How many neighbouring values share a scale."""
    largest_code: int
    """The largest size of the whole number that a scale multiplies."""
    packed: bool = False
    """Whether packed_blocks.h has its decoder."""
    has_minimums: bool = False

    def row_bytes(self, k: int) -> int:
        return k // self.block_values * self.block_bytes


FORMATS = {
    format.name: format
    for format in (
        BlockFormat("IQ2_XXS", 256, 66, 32, 43),
        BlockFormat("IQ2_XS", 256, 74, 16, 43),
        BlockFormat("IQ3_XXS", 256, 98, 32, 62),
        BlockFormat("IQ4_NL", 32, 18, 32, 127),
        BlockFormat("IQ3_S", 256, 110, 32, 15),
        BlockFormat("IQ2_S", 256, 82, 16, 43),
        BlockFormat("IQ4_XS", 256, 136, 32, 127),
        BlockFormat("IQ1_M", 256, 56, 16, 9),
        BlockFormat("Q2_0", 64, 18, 32, 2),
        BlockFormat("Q4_0", 32, 18, 32, 8, packed=True),
        BlockFormat("Q4_1", 32, 20, 32, 15, packed=True, has_minimums=True),
        BlockFormat("Q5_0", 32, 22, 32, 16, packed=True),
        BlockFormat("Q5_1", 32, 24, 32, 31, packed=True, has_minimums=True),
        BlockFormat("Q8_0", 32, 34, 32, 128, packed=True),
        BlockFormat("Q2_K", 256, 84, 16, 3, packed=True, has_minimums=True),
        BlockFormat("Q3_K", 256, 110, 16, 4, packed=True),
        BlockFormat("Q4_K", 256, 144, 32, 15, packed=True, has_minimums=True),
        BlockFormat("Q5_K", 256, 176, 32, 31, packed=True, has_minimums=True),
        BlockFormat("Q6_K", 256, 210, 16, 32, packed=True),
        BlockFormat("IQ1_S", 256, 50, 32, 9),
        BlockFormat("MXFP4", 32, 17, 32, 12, packed=True),
    )
}
Q8_1 = BlockFormat("Q8_1", 32, 36, 32, 128)
"""The activations' format: float16 d, float16 s, and 32 int8 codes."""
IQ1_DELTA = float(quants.IQ1_M.delta)
"""What IQ1_S and IQ1_M add to a codebook entry, or take from it."""


@cache
def codebook(name: str, device: str = "cpu") -> Tensor:
    """int8 [entries, values in an entry]. A format whose codes are their own values has one 0."""
    source = getattr(quants, "IQ4_NL" if name == "IQ4_XS" else name, None)
    if source and hasattr(source, "kvalues"):
        entries = np.array(source.kvalues)[:, None]
    elif source and source.grid_hex:
        source.init_grid()
        entries = source.grid.reshape(source.grid_shape)
    else:
        entries = np.zeros((1, 1))
    return torch.from_numpy(entries.astype(np.int8)).to(device)


@cache
def sign_patterns(device: str = "cpu") -> Tensor:
    """uint8 [128]. Bit j of the pattern that seven stored bits select makes value j negative."""
    return torch.tensor(list(quants.IQ2_XXS.ksigns), dtype=torch.uint8).to(device)


def format_named(name: str) -> BlockFormat:
    if name not in FORMATS:
        raise ValueError(f"unknown format {name!r}. Valid: {', '.join(FORMATS)}")
    return FORMATS[name]


def decoded_shape(blocks: Tensor, format: BlockFormat) -> tuple[int, int]:
    """The rows and the values in a row, of uint8 [rows, row bytes]."""
    if blocks.dtype != torch.uint8 or blocks.dim() != 2 or blocks.shape[1] % format.block_bytes:
        raise ValueError(
            f"{format.name} needs uint8 [rows, a multiple of {format.block_bytes} bytes], "
            f"got {blocks.dtype} {list(blocks.shape)}"
        )
    return len(blocks), blocks.shape[1] // format.block_bytes * format.block_values


def matvec_shape(weights: Tensor, x: Tensor, format: BlockFormat) -> tuple[int, int, int]:
    """rows, k and cols."""
    (rows, k), (cols, x_k) = decoded_shape(weights, format), decoded_shape(x, Q8_1)
    if k != x_k:
        raise ValueError(f"a row of weights has {k} values, and a row of x has {x_k}")
    return rows, k, cols


def quantised_shape(x: Tensor) -> tuple[int, int]:
    """Of the q8_1 blocks that hold x."""
    if x.dtype != torch.float32 or x.dim() != 2 or x.shape[1] % Q8_1.block_values:
        raise ValueError(
            f"needs float32 [rows, a multiple of 32 values], got {x.dtype} {list(x.shape)}"
        )
    return len(x), Q8_1.row_bytes(x.shape[1])


def expert_shape(
    blobs: list[Tensor], x: Tensor, out: Tensor, gate: BlockFormat, down: BlockFormat
) -> tuple[int, int]:
    """hidden and ff. The second follows from the size of a blob."""
    hidden = decoded_shape(x, Q8_1)[1]
    if not hidden or hidden % gate.block_values:
        raise ValueError(f"hidden is {hidden}, and {gate.name} needs {gate.block_values}s")
    if out.dtype != torch.float32 or out.shape[1:] != (hidden,):
        raise ValueError(f"out must be float32 [rows, {hidden}], not {out.dtype} {list(out.shape)}")
    unit = 2 * down.block_values * gate.row_bytes(hidden) + hidden * down.block_bytes
    size = blobs[0].numel() if blobs else 0
    if not size or size % unit or any((b.dtype, b.shape) != (torch.uint8, (size,)) for b in blobs):
        raise ValueError(f"blobs must be uint8 vectors of one length, a multiple of {unit}")
    return hidden, size // unit * down.block_values


def expert_indices(
    device: Device, starts: Tensor, n_groups: Tensor, tokens: Tensor, dest: Tensor
) -> list[Tensor]:
    """The four, as contiguous vectors."""
    n_groups = n_groups.reshape(-1)
    for indices in (starts, tokens, dest):
        require_indices(device, indices, indices.numel())
    require_indices(device, n_groups, 1)
    return [indices.contiguous() for indices in (starts, n_groups, tokens, dest)]


def require_present(device: Device, *tensors: Tensor) -> None:
    for tensor in tensors:
        if str(tensor.device) != device.torch_device:
            raise ValueError(f"expected tensors on {device.torch_device}, got {tensor.device}")
        if not tensor.numel():
            raise NothingToLaunch("needs non-empty tensors")
