from functools import cache

import numpy as np
import torch
from torch import Tensor

from hwbench_portable.operands import dense_rows
from hwbench_portable.quant_formats import (
    IQ1_DELTA,
    Q8_1,
    codebook,
    format_named,
    matvec_shape,
    require_present,
)
from hwbench_rocm.programs import HipDevice, own_program
from hwbench_rocm.targets import MOST_THREADS_A_SIDE

_THREADS, _COLUMNS = 256, 8
_MOST_GROUPS = 65535


def quant_matvec(device: HipDevice, weights: Tensor, x: Tensor, format: str) -> Tensor:
    layout = format_named(format)
    rows, k, cols = matvec_shape(weights, x, layout)
    require_present(device, weights, x)
    grid = -(-rows // (_THREADS // device.target.lanes)), -(-cols // _COLUMNS)
    if grid[0] * _THREADS > MOST_THREADS_A_SIDE or grid[1] > _MOST_GROUPS or k >= 2**35:
        raise NotImplementedError("it is too large for one launch")
    weights, x = dense_rows(weights), dense_rows(x)
    y = x.new_empty((cols, rows), dtype=torch.float32)
    program = own_program(
        "quant_matvec",
        FORMAT=layout.name,
        PACKED=int(layout.packed),
        HAS_MINIMUMS=int(layout.has_minimums),
        BLOCK_VALUES=layout.block_values,
        BLOCK_BYTES=layout.block_bytes,
        COLUMNS=_COLUMNS,
        THREADS=_THREADS,
    )
    tensors = weights, x, _entries(layout.name, device.torch_device), y
    long_sizes = map(np.int64, (weights.stride(0), x.stride(0), rows))
    sizes = map(np.int32, (k // Q8_1.block_values, cols))
    device.launch(program, grid, [_THREADS], [*tensors, *long_sizes, *sizes])
    return y


@cache
def _entries(name: str, device: str) -> Tensor:
    entries = codebook(name).numpy()
    if name.startswith("IQ1"):
        # In units of its offset, every value of this format is a whole number.
        entries = entries * round(1 / IQ1_DELTA)
        entries = np.concatenate([entries + 1, entries - 1])
    return torch.from_numpy(entries).to(device)
