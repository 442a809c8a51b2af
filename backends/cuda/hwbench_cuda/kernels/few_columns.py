"""quant_matvec for a packed format and one or two columns."""

from functools import cache
from math import gcd

from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels import formats
from hwbench_cuda.launch import Program, ceil_div, run
from hwbench_portable.quant_formats import FORMATS, Q8_1

_ROWS, _THREADS = 4, 128


def takes(format: str, cols: int) -> bool:
    """Where scales cost more to decode, or columns are more, the tensor cores measured faster."""
    layout = FORMATS[format]
    most = 2 if layout.block_values == Q8_1.block_values else 1
    return layout.packed and layout.scale_values == Q8_1.block_values and cols <= most


def multiply_few(
    device: CudaDevice, weights: Tensor, x: Tensor, y: Tensor, format: str, per_column: bool
) -> None:
    (cols, rows), parts = y.shape, x.shape[1] // Q8_1.block_bytes
    columns = 1 if per_column else cols
    alignment = gcd(weights.data_ptr(), weights.stride(0), weights.shape[1], 16)
    # Blocks that straddle words take many loads, and x's scattered ones would compete with those.
    stages_x = FORMATS[format].block_bytes % 4 == 2
    stages_x &= gcd(x.data_ptr(), x.stride(0), x.shape[1], 16) == 16
    program = program_for(format, columns, alignment, stages_x)
    run(
        *(device, program, (ceil_div(rows, _ROWS), cols // columns), _THREADS),
        *(weights, x, y, weights.stride(0), x.stride(0), rows, parts),
    )


@cache
def program_for(format: str, columns: int, alignment: int, stages_x: bool) -> Program:
    own = {"COLUMNS": columns, "ALIGNMENT": alignment, "STAGES_X": int(stages_x)}
    macros = formats.macros(format) | own | {"THREADS": _THREADS, "ROWS": _ROWS}
    return Program("few_columns", tuple(macros.items()))
