"""Uniform numbers whose whole state is one tensor on the device. torch's is on the host."""

import torch
from torch import Tensor

# SplitMix64's constants, as the signed numbers that torch wraps around.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_BITS = 24


class Uniforms:
    def __init__(self, device: str, seed: int) -> None:
        self._state = torch.empty(1, dtype=torch.int64, device=device)
        self.restart(seed)

    def restart(self, seed: int) -> None:
        self._state.fill_((seed + 2**63) % 2**64 - 2**63)

    def draw(self, count: int) -> Tensor:
        """float32 in [0, 1), the same on every device."""
        word = self._state + torch.arange(1, count + 1, device=self._state.device) * _STRIDE
        self._state.copy_(word[-1:])
        for places, factor in _ROUNDS:
            word = (word ^ _top_bits(word, 64 - places)) * factor
        return _top_bits(word, _BITS).float() * 2.0**-_BITS


def _top_bits(word: Tensor, count: int) -> Tensor:
    return (word >> (64 - count)) & (2**count - 1)
