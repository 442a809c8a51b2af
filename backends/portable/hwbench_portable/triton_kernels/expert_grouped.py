"""expert_grouped, as: gather x, gate and up, silu and quantise, down, scatter.

A Triton kernel cannot portably follow a list of pointers, so each blob gets its own two launches of
the mat-vec kernel. They read their entries from `spans`, and the host never learns a count.

An entry whose token is outside x gives a row of NaN, and one whose dest is outside out is dropped:
checking them would stall the device.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.quant_formats import (
    Q8_1,
    expert_indices,
    expert_shape,
    format_named,
    require_present,
)
from hwbench_portable.triton_kernels.launching import grid_of
from hwbench_portable.triton_kernels.quant_matvec import multiply
from hwbench_portable.triton_kernels.quantize_q8_1 import BLOCKS, store_q8_1
from hwbench_portable.triton_kernels.rows import row_of

_WIDTH = 1024


@triton.jit
def _start_of(
    starts: tl.tensor, group: tl.tensor, live: tl.tensor, entries: tl.tensor
) -> tl.tensor:
    start = tl.load(starts + tl.minimum(group, live)).to(tl.int32)
    return tl.minimum(tl.maximum(start, 0), entries)


@triton.jit(do_not_specialize=["groups", "entries"])
def _spans_kernel(
    starts: tl.tensor, n_groups: tl.tensor, spans: tl.tensor, groups: tl.tensor, entries: tl.tensor
) -> None:
    """The first entry and the end of each group, and then of all. A spare group has none."""
    live = tl.maximum(tl.load(n_groups).to(tl.int32), 0)
    for group in range(groups):
        tl.store(spans + 4 * group, _start_of(starts, group, live, entries))
        tl.store(spans + 4 * group + 1, _start_of(starts, group + 1, live, entries))
    tl.store(spans + 4 * groups, _start_of(starts, 0, live, entries))
    tl.store(spans + 4 * groups + 1, _start_of(starts, groups, live, entries))


@triton.jit(do_not_specialize=["x_rows", "width"])
def _gather_kernel(
    x: tl.tensor,
    tokens: tl.tensor,
    gathered: tl.tensor,
    span: tl.tensor,
    x_rows: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    first, end = tl.load(span), tl.load(span + 1)
    for entry in range(first + tl.program_id(0), end, tl.num_programs(0)):
        source = row_of(x, tl.minimum(tl.maximum(tl.load(tokens + entry), 0), x_rows - 1), width)
        for start in range(0, width, WIDTH):
            at = start + tl.arange(0, WIDTH)
            data = tl.load(source + at, mask=at < width)
            tl.store(row_of(gathered, entry, width) + at, data, mask=at < width)


@triton.jit(do_not_specialize=["ff"])
def _middle_kernel(
    both: tl.tensor,
    codes: tl.tensor,
    halves: tl.tensor,
    span: tl.tensor,
    ff: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    first, end = tl.load(span), tl.load(span + 1)
    block, lane, blocks = tl.arange(0, BLOCKS)[:, None], tl.arange(0, 32)[None, :], ff // 32
    for entry in range(first + tl.program_id(0), end, tl.num_programs(0)):
        for start in range(0, blocks, BLOCKS):
            at = row_of(both, entry, 2 * ff) + start * 32 + (block * 32 + lane)
            gate = tl.load(at, mask=block < blocks - start, other=0.0)
            up = tl.load(at + ff, mask=block < blocks - start, other=0.0)
            place = tl.cast(entry, tl.int64) * blocks + start
            store_q8_1(codes, halves, place, blocks - start, gate * tl.sigmoid(gate) * up)


@triton.jit(do_not_specialize=["x_rows", "out_rows", "hidden", "stride"])
def _scatter_kernel(
    y: tl.tensor,
    tokens: tl.tensor,
    dest: tl.tensor,
    out: tl.tensor,
    span: tl.tensor,
    x_rows: tl.tensor,
    out_rows: tl.tensor,
    hidden: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    first, end = tl.load(span), tl.load(span + 1)
    for entry in range(first + tl.program_id(0), end, tl.num_programs(0)):
        token, row = tl.load(tokens + entry), tl.load(dest + entry)
        spoilt = tl.where((token >= 0) & (token < x_rows), 1.0, float("nan"))
        if (row >= 0) & (row < out_rows):
            for start in range(0, hidden, WIDTH):
                at = start + tl.arange(0, WIDTH)
                values = tl.load(row_of(y, entry, hidden) + at, mask=at < hidden)
                tl.store(row_of(out, row, stride) + at, values * spoilt, mask=at < hidden)


def expert_grouped(
    device: Device,
    blobs: list[Tensor],
    starts: Tensor,
    n_groups: Tensor,
    tokens: Tensor,
    dest: Tensor,
    x: Tensor,
    out: Tensor,
    gate_format: str,
    down_format: str,
) -> Tensor:
    gate, down = format_named(gate_format), format_named(down_format)
    hidden, ff = expert_shape(blobs, x, out, gate, down)
    require_present(device, *blobs, x, out)
    starts, n_groups, tokens, dest = expert_indices(device, starts, n_groups, tokens, dest)
    groups, entries = min(len(blobs), len(starts) - 1), min(len(tokens), len(dest))

    # Rows of 16 bytes, since Triton would build the kernel again for another alignment.
    spans = x.new_empty((groups + 1, 4), dtype=torch.int32)
    gathered, middle = (x.new_empty((entries, Q8_1.row_bytes(k))) for k in (hidden, ff))
    both, y = (out.new_empty((entries, width)) for width in (2 * ff, hidden))
    target = out if out.stride(1) == 1 else out.contiguous()
    grid, usual = grid_of(device, entries), triton.cdiv(entries, max(groups, 1))
    split = 2 * ff * gate.row_bytes(hidden)

    _spans_kernel[(1,)](starts, n_groups, spans, groups, entries)
    _gather_kernel[grid](
        x.contiguous().view(torch.int8),
        tokens,
        gathered.view(torch.int8),
        spans[groups],
        len(x),
        x.shape[1],
        _WIDTH,
    )
    for group in range(groups):
        multiply(device, gate, blobs[group][:split], gathered, both, spans[group], usual)
    _middle_kernel[grid](
        both, middle.view(torch.int8), middle.view(torch.float16), spans[groups], ff, BLOCKS
    )
    for group in range(groups):
        multiply(device, down, blobs[group][split:], middle, y, spans[group], usual)
    _scatter_kernel[grid](
        y, tokens, dest, target, spans[groups], len(x), len(out), hidden, target.stride(0), _WIDTH
    )
    return out if target is out else out.copy_(target)
