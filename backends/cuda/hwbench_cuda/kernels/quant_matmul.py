"""quant_matvec for a prompt: one launch rearranges the columns, and another multiplies."""

from functools import cache, lru_cache
from itertools import product

from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels import formats
from hwbench_cuda.launch import Program, ceil_div, run
from hwbench_portable.quant_formats import FORMATS, Q8_1

# These mirror panels.cuh and quant_matmul.cu.
_PANEL_COLUMNS, _UNIT_PARTS, _THREADS = 16, 8, 128
_PANELS = (2, 4)
# A lane holds a unit in registers. Up to this size, an SM has room for three blocks of two panels.
_SMALL_UNIT_BYTES = 160
_SLICES = (1, 2, 3, 4, 6, 8, 16)


def multiply_prompt(
    device: CudaDevice, weights: Tensor, x: Tensor, y: Tensor, format: str, per_column: bool
) -> None:
    (cols, rows), parts = y.shape, x.shape[1] // Q8_1.block_bytes
    row_tiles, units = ceil_div(rows, _THREADS), ceil_div(parts, _UNIT_PARTS)
    panels, slice_units = tiling(format, row_tiles, units, cols, device.multiprocessors)
    tiles, slices = ceil_div(cols, panels * _PANEL_COLUMNS), ceil_div(units, slice_units)
    if tiles * panels > 65535 or tiles * row_tiles >= 2**31:
        raise NotImplementedError("it has too many columns for one launch")
    alignment = formats.unit_alignment(format, weights.data_ptr(), weights.stride(0))
    arrange, multiply = programs_for(format, panels, alignment, per_column)
    padded_parts = units * _UNIT_PARTS
    arranged = x.new_empty((tiles * padded_parts * panels, _panel_bytes(format)))
    by_slice = y.new_empty((slices, cols, rows)) if slices > 1 else y
    counters = x.new_empty((tiles * row_tiles * (slices > 1), 4))
    run(
        *(device, arrange, (32 * padded_parts // _THREADS, tiles * panels), _THREADS),
        *(x, arranged, counters, x.stride(0), cols, parts, padded_parts, len(counters)),
    )
    run(
        *(device, multiply, (tiles * row_tiles, slices), _THREADS),
        *(weights, arranged, by_slice, y, counters, formats.tables(format, device.torch_device)),
        *(weights.stride(0), rows, weights.shape[1], cols, tiles, slice_units),
        shared_bytes=0 if per_column else shared_bytes(format, panels, alignment),
    )


@lru_cache(maxsize=4096)
def tiling(
    format: str, row_tiles: int, units: int, cols: int, multiprocessors: int
) -> tuple[int, int]:
    """The panels in a tile and the units in a slice that should take the least time."""

    def cost(choice: tuple[int, int]) -> float:
        panels, slice_units = choice
        slices = ceil_div(units, slice_units)
        blocks = row_tiles * ceil_div(cols, panels * _PANEL_COLUMNS) * slices
        rounds = ceil_div(blocks, multiprocessors)
        resident = 2 + (panels == 2 and formats.unit_bytes(format) <= _SMALL_UNIT_BYTES)
        # A block that has its SM to itself waits half as long as it works.
        waiting = 0.5 * (rounds % resident == 1)
        # Decoding costs as much as two more panels, and joining slices as two units of each.
        return (rounds + waiting) * ((panels + 2) * slice_units + 2 * panels * (slices > 1))

    return min(product(_PANELS, [ceil_div(units, n) for n in _SLICES]), key=cost)


@cache
def programs_for(
    format: str, panels: int, alignment: int, per_column: bool
) -> tuple[Program, Program]:
    scales, minimums = _factors(format)
    layout = {
        "THREADS": _THREADS,
        "PANELS": panels,
        "SCALES_A_PART": scales,
        "MINIMUMS_A_PART": minimums,
    }
    own = {
        "LARGEST_CODE": FORMATS[format].largest_code,
        "PER_COLUMN": int(per_column),
        "ALIGNMENT": 1 if per_column else alignment,
    }
    macros = layout | formats.macros(format) | own
    return Program("make_panels", tuple(layout.items())), Program(
        "quant_matmul", tuple(macros.items())
    )


def shared_bytes(format: str, panels: int, alignment: int) -> int:
    pitch = ceil_div(formats.unit_bytes(format) + 16 - alignment, 16) | 1
    a_row = 16 * pitch + 2 * (32 + 4 * sum(_factors(format)))
    return 2 * _UNIT_PARTS * panels * _panel_bytes(format) + _THREADS * a_row


def _factors(format: str) -> tuple[int, int]:
    """The scales and the minimums of a part."""
    scales = Q8_1.block_values // FORMATS[format].scale_values
    return scales, scales * FORMATS[format].has_minimums


def _panel_bytes(format: str) -> int:
    return _PANEL_COLUMNS * (32 + 4 * (1 + _factors(format)[1]))
