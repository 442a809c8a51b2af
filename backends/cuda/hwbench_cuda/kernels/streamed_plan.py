"""How streamed.cuh shares a product among blocks, within a chip's shared memory."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from hwbench_cuda.kernels import formats
from hwbench_cuda.kernels.product_plan import Product
from hwbench_cuda.launch import Program, ceil_div

MOST_COLUMNS = 2
# These mirror held_columns.cuh and streamed.cuh.
_COLUMN_PITCH = 304
_STREAMING = np.dtype([("numbers", np.int32, 5)])
# With more, some SMs take more than their share of the memory's speed, and the others end late.
_SLOTS = 2
# Two columns take too many registers for twelve warps. Eight also measured faster with large units,
# and where a block has few bytes, since each warp first loads x for itself.
_WARPS, _LARGE_UNIT_BYTES, _FEW_BYTES = (12, 8, 4), 192, 200_000
# A block that had room for the results of fewer steps would spend too much of its time on starting.
_FEWEST_STEPS = 8


@dataclass(frozen=True)
class StreamedPlan:
    program: Program
    blocks: int
    """For each matrix."""
    threads: int
    shared_bytes: int
    streaming: np.ndarray
    """The kernel's argument."""


@lru_cache(maxsize=4096)
def plan_stream(
    program: Program, product: Product, multiprocessors: int, shared_bytes: int
) -> StreamedPlan | None:
    """None if a row has more units than a block has threads, or shared memory is short."""
    units, unit_bytes = ceil_div(product.k, formats.UNIT_VALUES), formats.unit_bytes(product.format)
    result_bytes = 4 * (product.columns * units | 1)

    def needed(warps: int, rows: int, copies: int = 1) -> int:
        slots = warps * _SLOTS * (32 * unit_bytes + 32)
        columns = product.columns * units * _COLUMN_PITCH
        return formats.table_bytes(product.format, copies) + slots + columns + rows * result_bytes

    def fits(warps: int) -> bool:
        step_rows = 32 * warps // units
        return step_rows > 0 and needed(warps, _FEWEST_STEPS * step_rows) <= shared_bytes

    at_once = max(multiprocessors // product.matrices, 1)
    is_brief = product.rows * units * unit_bytes < at_once * _FEW_BYTES
    skips_most = product.columns > 1 or unit_bytes > _LARGE_UNIT_BYTES or is_brief
    warps = next(filter(fits, _WARPS[skips_most:]), 0)
    if not warps:
        return None
    rounds = ceil_div(product.rows, at_once * ((shared_bytes - needed(warps, 0)) // result_bytes))
    rows = ceil_div(product.rows, at_once * rounds)
    copies = formats.codebook_copies(product.format, shared_bytes - needed(warps, rows))
    macros = formats.macros(product.format, copies, formats.SIGN_COPIES) | {
        "THREADS": 32 * warps,
        "SLOTS": _SLOTS,
        "ALIGNMENT": product.alignment,
        "COLUMNS": product.columns,
    }
    sizes = product.rows, product.k // 32, rows, 32 * warps // units, ceil_div(1 << 20, units)
    return StreamedPlan(
        Program(program.entry, (*program.macros, *macros.items())),
        ceil_div(product.rows, rows),
        32 * warps,
        needed(warps, rows, copies),
        np.array([(sizes,)], _STREAMING),
    )
