"""sample. Nothing is sorted, and the launches depend only on the shape and the settings."""

import torch
import triton
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import dense_rows, require
from hwbench_portable.sampling import in_float32_range, require_settings
from hwbench_portable.triton_kernels.argmax import argmax
from hwbench_portable.triton_kernels.launching import block_for, grid_of, warps_for
from hwbench_portable.triton_kernels.sample.held import (
    best_groups_kernel,
    held_kernel,
    maxima_kernel,
)
from hwbench_portable.triton_kernels.sample.rejection import draw_kernel, weigh_kernel
from hwbench_portable.triton_kernels.sample.streaming import first_k_kernel

_MOST_HELD = 4096
_LEAST_GROUP = 8
# How many of a float32's leading bits a logit of each dtype can set.
_KEY_BITS = {torch.float32: 32, torch.float16: 19, torch.bfloat16: 16}


def sample(
    device: Device, logits: Tensor, uniform: Tensor, temperature: float, top_k: int, top_p: float
) -> Tensor:
    require_settings(logits, uniform, temperature, top_k, top_p)
    require(device, (logits, logits.shape))
    require(device, (uniform, uniform.shape))
    if temperature == 0 or top_k == 1:
        return argmax(device, logits)
    call = _Call(device, dense_rows(logits), dense_rows(uniform), temperature, top_p)
    top_k = int(top_k) if top_k < call.vocab else 0
    if call.chunks > call.held:
        raise NotImplementedError(f"needs a vocabulary of at most {call.held**2}")
    if call.chunks == 1:
        call.from_held(top_k, None, 1)
    elif 0 < top_k * _LEAST_GROUP <= call.held:
        # Large enough for a program to hold all the maxima, if it can still hold the best groups.
        group = max(triton.next_power_of_2(call.chunks), _LEAST_GROUP)
        group = min(group, call.held // triton.next_power_of_2(top_k))
        call.from_held(top_k, call.best_groups(top_k, group), group)
    else:
        call.by_rejection(call.masked(top_k) if top_k else call.logits)
    return call.tokens


class _Call:
    def __init__(
        self, device: Device, logits: Tensor, uniform: Tensor, temperature: float, top_p: float
    ) -> None:
        self.device, self.logits, self.uniform = device, logits, uniform
        self.scale, self.top_p = in_float32_range(1 / temperature), in_float32_range(top_p)
        self.rows, self.vocab = logits.shape
        self.held = min(device.limits["row_block"] // 2, _MOST_HELD)
        self.chunks = triton.cdiv(self.vocab, self.held)
        self.key_bits = _KEY_BITS[logits.dtype]
        self.tokens = logits.new_empty(self.rows, dtype=torch.int64)

    def from_held(self, top_k: int, best: Tensor | None, group: int) -> None:
        block = block_for(self.device, self.vocab if best is None else top_k * group)
        together = min(self.held // block, triton.next_power_of_2(self.rows)) if best is None else 1
        held_kernel[grid_of(self.device, triton.cdiv(self.rows, together))](
            *(self.logits, best, self.uniform, self.tokens, self.logits.stride(0)),
            *(self.rows, self.vocab, self.scale, top_k, self.top_p, self.key_bits),
            ROWS=together,
            BLOCK=block,
            GROUP=group,
            num_warps=self._warps(together * block),
        )

    def best_groups(self, top_k: int, group: int) -> Tensor:
        groups, together = (
            triton.cdiv(self.vocab, group),
            self.held // block_for(self.device, group),
        )
        pieces = self.rows * triton.cdiv(groups, together)
        maxima = self.logits.new_empty((self.rows, groups), dtype=torch.float32)
        best = self.logits.new_empty((self.rows, top_k), dtype=torch.int32)
        maxima_kernel[grid_of(self.device, pieces)](
            *(self.logits, maxima, self.logits.stride(0), pieces, self.vocab),
            GROUPS=together,
            GROUP=group,
            num_warps=self._warps(self.held),
        )
        if groups > self.held:
            return self._streamed(maxima, best, top_k, listed=True)
        block = block_for(self.device, groups)
        best_groups_kernel[grid_of(self.device, self.rows)](
            *(maxima, best, self.rows, groups, top_k, self.key_bits),
            BLOCK=block,
            num_warps=self._warps(block),
        )
        return best

    def masked(self, top_k: int) -> Tensor:
        masked = self.logits.new_empty(self.logits.shape)
        return self._streamed(self.logits, masked, top_k, listed=False)

    def _streamed(self, values: Tensor, out: Tensor, top_k: int, listed: bool) -> Tensor:
        first_k_kernel[grid_of(self.device, self.rows)](
            *(values, out, values.stride(0), *values.shape, top_k, self.key_bits),
            BLOCK=self.held,
            LISTED=listed,
            num_warps=self._warps(self.held),
        )
        return out

    def by_rejection(self, logits: Tensor) -> None:
        pieces, stride = self.rows * self.chunks, logits.stride(0)
        peaks, masses, ahead = (logits.new_empty(pieces, dtype=torch.float32) for _ in range(3))
        options = {"BLOCK": self.held, "num_warps": self._warps(self.held)}

        def weigh(into: Tensor, tokens: Tensor | None) -> None:
            weigh_kernel[grid_of(self.device, pieces)](
                logits, peaks, into, tokens, stride, pieces, self.vocab, self.scale, **options
            )

        def draw(ahead: Tensor | None) -> None:
            draw_kernel[grid_of(self.device, self.rows)](
                *(logits, peaks, masses, ahead, self.uniform, self.tokens, stride),
                *(self.rows, self.vocab, self.scale, self.top_p),
                CHUNKS=block_for(self.device, self.chunks),
                **options,
            )

        weigh(masses, None)
        draw(None)
        if self.top_p < 1:
            weigh(ahead, self.tokens)
            draw(ahead)

    def _warps(self, elements: int) -> int:
        return warps_for(self.device, elements, per_thread=16)
