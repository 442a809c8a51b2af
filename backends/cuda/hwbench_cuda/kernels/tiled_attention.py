"""The launch that dense attention and a paged prefill share."""

from functools import cache
from math import gcd

import numpy as np
import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.hopper import TYPES, WARPGROUP, tensor_map
from hwbench_cuda.kernels.wgmma import wgmma
from hwbench_cuda.launch import Program, run

ROWS = KEYS = 128
LEAST_BOX = 8
_PANEL, _WIDTHS = 64, (64, 128)

# It mirrors `Batch` in paged_batch.cuh.
BATCH = np.dtype(
    [("pointers", np.uint64, 9), ("strides", np.uint32, 6), ("sizes", np.int32, 7)]
    + [(name, np.float32) for name in ("scale", "v_scale")],
    align=True,
)


def require_heads(q: Tensor, kv_heads: int) -> None:
    if q.dtype not in TYPES or q.shape[-1] not in _WIDTHS:
        raise NotImplementedError("needs 16-bit queries with a head_dim of 64 or 128")
    if q.shape[-2] // kv_heads > ROWS:
        raise NotImplementedError(f"needs at most {ROWS} heads for each kv head")


@cache
def program_for(
    dtype: torch.dtype,
    dim: int,
    group: int,
    page_size: int,
    causal: bool,
    windowed: bool,
    parts: int = 1,
) -> Program:
    """A `page_size` of 0 is for dense tensors."""
    element = TYPES[dtype]
    return Program.of(
        "tiled_attention",
        wgmma("times_keys", element, KEYS, a_in_registers=True)
        + wgmma("times_values", element, dim, a_in_registers=True, b_by_row=True),
        element=element,
        dim=dim,
        group=group,
        paged=page_size > 0,
        page=page_size or KEYS,
        box=gcd(page_size, KEYS),
        causal=causal,
        windowed=windowed,
        parts=parts,
        shared_bytes=_shared_bytes(dim),
    )


def _shared_bytes(dim: int) -> int:
    """Five tiles, the warps' scratch, and the barriers."""
    return 5 * KEYS * 2 * dim + (17 << 10)


def attend_in_tiles(
    device: CudaDevice,
    program: Program,
    batch: np.ndarray,
    most_tiles: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> None:
    """q is [tokens, heads, head_dim], and k and v are [pages, page_size, kv_heads, head_dim]."""
    group, box = q.shape[1] // k.shape[2], int(dict(program.macros)["BOX"])
    run(
        *(device, program, (min(most_tiles, device.multiprocessors),), 3 * WARPGROUP),
        tensor_map(q[None], 1, ROWS // group, group, _PANEL),
        *(tensor_map(cache, 1, box, 1, _PANEL) for cache in (k, v)),
        batch,
        shared_bytes=_shared_bytes(q.shape[2]),
    )
