"""w4a16_matmul's launch for up to 32 rows of x."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.hopper import TYPES, Scaled, int32s
from hwbench_cuda.launch import Program, ceil_div, run

MOST_ROWS = 32


class FewRowsTiling(NamedTuple):
    tokens: int
    tiles: int
    depth: int
    warps: int

    @property
    def shared_bytes(self) -> int:
        stages = self.depth * (1024 * self.tiles + 256 * self.tokens)
        return self.warps * max(stages, 4 * self.tokens * (16 * self.tiles + 4))


def tiling_for(m: int, n: int, multiprocessors: int) -> FewRowsTiling:
    """An SM holds eight warps: one block if that covers the weights, and otherwise two."""
    tokens, tiles = max(8, 1 << (m - 1).bit_length()), ceil_div(n, 16 * multiprocessors)
    if tiles > 3:
        return FewRowsTiling(tokens, 3, depth=2, warps=4)
    return FewRowsTiling(tokens, tiles, depth=2 if tokens == MOST_ROWS else 3, warps=8)


@cache
def program_for(
    format: str, dtype: torch.dtype, tiling: FewRowsTiling, row_bytes: int, ragged: bool
) -> Program:
    types = {"format": format.capitalize(), "element": TYPES[dtype]}
    sizes = {**tiling._asdict(), "shared_bytes": tiling.shared_bytes, "row_bytes": row_bytes}
    return Program.of("few_rows", "", ragged=ragged, **types, **sizes)


def multiply_few_rows(
    device: CudaDevice, format: str, x: Tensor, weights: Scaled, c: Tensor
) -> None:
    (m, n), row_bytes = c.shape, weights.values.shape[1]
    tiling = tiling_for(m, n, device.multiprocessors)
    columns = 16 * tiling.tiles
    int32s(n + columns, 128 * row_bytes)
    run(
        *(device, program_for(format, c.dtype, tiling, row_bytes, n % columns > 0)),
        *((ceil_div(n, columns),), 32 * tiling.warps),
        *(x, weights.values, weights.scales, c),
        *int32s(m, n),
        shared_bytes=tiling.shared_bytes,
    )
