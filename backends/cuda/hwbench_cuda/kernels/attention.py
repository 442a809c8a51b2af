"""attention's forward pass. To the kernel, each sequence is one page."""

import numpy as np
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.hopper import counters, int32s
from hwbench_cuda.kernels.tiled_attention import (
    BATCH,
    ROWS,
    attend_in_tiles,
    program_for,
    require_heads,
)
from hwbench_cuda.launch import ceil_div
from hwbench_portable.operands import attention_operands, decline_gradients


def attention(device: CudaDevice, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k, v = attention_operands(device, q, k, v)
    decline_gradients(q, k, v)
    (sequences, length, heads, dim), kv_heads = q.shape, k.shape[2]
    require_heads(q, kv_heads)
    group, o, zeros = heads // kv_heads, q.new_empty(q.shape), counters(device)
    (tiles,) = int32s(sequences * ceil_div(length, ROWS // group) * kv_heads)
    pointers = [0] * 6 + [o.data_ptr(), 0, zeros.data_ptr()]
    sizes = int32s(sequences, sequences * length, kv_heads, sequences, length, length, 0)
    batch = np.array([(pointers, 0, sizes, dim**-0.5, 1)], BATCH)
    program = program_for(q.dtype, dim, group, 0, bool(causal), windowed=False)
    attend_in_tiles(device, program, batch, int(tiles), q.flatten(0, 1), k, v)
    return o
