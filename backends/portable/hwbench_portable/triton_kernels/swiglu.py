"""swiglu, over its operands as flat vectors. The backward pass recomputes the sigmoid."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.autograd import differentiable
from hwbench_portable.operands import require
from hwbench_portable.triton_kernels.launching import grid_of
from hwbench_portable.triton_kernels.rows import load, store

_BLOCK = 1024


@triton.jit
def _forward_kernel(
    gate: tl.tensor, up: tl.tensor, y: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        gates, ups = load(gate, at, count), load(up, at, count)
        store(y, at, count, gates * tl.sigmoid(gates) * ups)


@triton.jit
def _backward_kernel(
    dy: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    d_gate: tl.tensor,
    d_up: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(count, BLOCK)
    for done in range(tl.program_id(0), blocks, tl.num_programs(0)):
        # Last blocks first: whatever ran before has left those in the cache.
        at = tl.cast(blocks - 1 - done, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        incoming, gates, ups = load(dy, at, count), load(gate, at, count), load(up, at, count)
        share = tl.sigmoid(gates)
        store(d_up, at, count, incoming * gates * share)
        store(d_gate, at, count, incoming * ups * share * (1 + gates * (1 - share)))


def swiglu(device: Device, gate: Tensor, up: Tensor) -> Tensor:
    require(device, (gate, gate.shape), (up, gate.shape))
    forward, backward = partial(_forward, device), partial(_backward, device)
    return differentiable(device, forward, backward, gate.contiguous(), up.contiguous())


def _forward(device: Device, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    y, count = gate.new_empty(gate.shape), gate.numel()
    _forward_kernel[grid_of(device, triton.cdiv(count, _BLOCK))](gate, up, y, count, _BLOCK)
    return y, gate, up


def _backward(device: Device, dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    d_gate, d_up = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    grid = grid_of(device, triton.cdiv(gate.numel(), _BLOCK))
    _backward_kernel[grid](dy.contiguous(), gate, up, d_gate, d_up, gate.numel(), _BLOCK)
    return d_gate, d_up
