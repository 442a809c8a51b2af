"""Conventions that a port often gets wrong, as changes to the references."""

from collections.abc import Collection, Mapping
from itertools import combinations

import torch
from torch import Tensor

import hwbench
from hwbench_models.parity.bounds import expectations
from hwbench_models.parity.dump import IGNORED, Dump
from hwbench_models.parity.evaluation import evaluate
from hwbench_models.parity.printing import Printing
from hwbench_models.transformer import References

INTERLEAVED = "interleaved RoPE (neighbours are paired, not i with i + head_dim/2)"
# Attention sees only differences of position, so positions that run on change nothing alone.
RUN_ON = "positions and attention that run on across sequences"
TILED = "kv heads tiled rather than repeated (head h reads kv head h % num_kv_heads)"
SUMMED = "a summed loss (not the mean over tokens)"
# Deriving bounds takes several runs, so a candidate must first come this close.
_PROMISING = 0.01


class Mistaken(References):
    def __init__(self, mistakes: Collection[str]) -> None:
        self.mistakes = mistakes

    def rope(self, x: Tensor, theta: float) -> Tensor:
        if INTERLEAVED in self.mistakes:
            # Queries and keys are reordered alike, so their products need no reordering back.
            x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
        return hwbench.reference("rope", x=self._sequences(x), theta=theta).reshape(x.shape)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        if TILED in self.mistakes:
            k, v = (x.repeat(1, 1, q.shape[2] // x.shape[2], 1) for x in (k, v))
        operands = {name: self._sequences(x) for name, x in zip("qkv", (q, k, v), strict=True)}
        return hwbench.reference("attention", **operands, causal=causal).reshape(q.shape)

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        loss = hwbench.reference("cross_entropy", logits=logits, targets=targets)
        return loss * (targets != IGNORED).sum() if SUMMED in self.mistakes else loss

    def _sequences(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)[None] if RUN_ON in self.mistakes else x


def possible_mistakes(dump: Dump) -> list[str]:
    """Those that make a difference in this configuration."""
    config = dump.config
    matters = {
        INTERLEAVED: config.head_dim > 2 and config.seq > 1,
        RUN_ON: config.batch > 1,
        TILED: 1 < config.num_kv_heads < config.n_heads,
        SUMMED: config.batch * config.seq > 1,
    }
    return [mistake for mistake, possible in matters.items() if possible]


def explanation(dump: Dump, coarse: Mapping[str, Printing]) -> tuple[tuple[str, ...], bool]:
    """The fewest mistakes that explain the dump, and whether all of it or only its logits."""
    possible = possible_mistakes(dump)
    partial: tuple[str, ...] = ()
    for mistakes in (
        c for count in range(len(possible)) for c in combinations(possible, count + 1)
    ):
        logits = evaluate(dump, Mistaken(mistakes))["logits"]
        if not (dump.results["logits"] - logits).norm() <= _PROMISING * logits.norm():
            continue
        expected = expectations(dump, Mistaken(mistakes), coarse)
        wrong = [name for name, e in expected.items() if e.judge(dump.results[name]).reason]
        if not wrong:
            return mistakes, True
        if "logits" not in wrong and SUMMED not in mistakes:
            partial = partial or mistakes
    return partial, False
