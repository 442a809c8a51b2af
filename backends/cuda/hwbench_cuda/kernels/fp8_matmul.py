"""scaled_matmul's launch for many rows."""

from functools import cache, lru_cache
from typing import NamedTuple

from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.hopper import (
    BAND,
    MOST_SHARED_BYTES,
    ROW_BYTES,
    WARPGROUP,
    Scaled,
    int32s,
    scales_of,
    tensor_map,
)
from hwbench_cuda.kernels.wgmma import wgmma
from hwbench_cuda.launch import Program, ceil_div, run

_GROUPS = 2


class ManyRowsTiling(NamedTuple):
    bands: int
    columns: int
    stages: int
    cluster: int

    @property
    def rows(self) -> int:
        return BAND * _GROUPS * self.bands

    def blocks(self, m: int, n: int) -> int:
        return ceil_div(m, self.rows) * ceil_div(n, self.cluster * self.columns) * self.cluster


TILINGS = (
    ManyRowsTiling(1, 32, 8, 1),
    ManyRowsTiling(1, 96, 6, 1),
    ManyRowsTiling(1, 192, 4, 1),
    ManyRowsTiling(2, 128, 3, 2),
)
# What a step costs beside its products, in elements of a tile.
_STEP_COST = 8192


@lru_cache(maxsize=4096)
def tiling_for(m: int, n: int, multiprocessors: int) -> ManyRowsTiling:
    def cost(tiling: ManyRowsTiling) -> int:
        waves = ceil_div(tiling.blocks(m, n), multiprocessors)
        return waves * (tiling.rows * tiling.columns + _STEP_COST)

    return min(TILINGS, key=cost)


@cache
def program_for(tiling: ManyRowsTiling, by_block: bool) -> Program:
    sizes = {**tiling._asdict(), "groups": _GROUPS, "shared_bytes": MOST_SHARED_BYTES}
    product = wgmma("product", "E4M3", tiling.columns)
    return Program.of("fp8_matmul", product, by_block=by_block, **sizes)


def multiply_many_rows(device: CudaDevice, a: Scaled, b: Scaled, c: Tensor, by_block: bool) -> None:
    (m, n), k = c.shape, a.values.shape[1]
    tiling = tiling_for(m, n, device.multiprocessors)
    blocks = min(tiling.blocks(m, n), device.multiprocessors // tiling.cluster * tiling.cluster)
    loaded_rows = min(m, tiling.rows) if tiling.cluster == 1 else tiling.rows // 2
    run(
        *(device, program_for(tiling, by_block), (blocks,), (_GROUPS + 1) * WARPGROUP),
        tensor_map(a.values, loaded_rows, ROW_BYTES),
        tensor_map(b.values, tiling.columns, ROW_BYTES),
        *(tensor_map(c, 16, 32), scales_of(a.scales), scales_of(b.scales)),
        *int32s(m, n, k),
        shared_bytes=MOST_SHARED_BYTES,
    )
