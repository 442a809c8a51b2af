"""A bound for a deep function, from how its answer moves when every rounding is made at random.

Rules cannot see that errors cancel, so their bound grows several times over with each layer. Here
each operation's own error is put into its value, and the function itself carries it to the end.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hwbench.verify.bounds.operators import aten
from hwbench.verify.bounds.perturbed import Signs
from hwbench.verify.bounds.rounding import DEVIATIONS, Estimate, finite

# Each pair is two runs with opposite errors, so that one of them crosses any step that is near.
# With errors 4 times the largest real ones, a real one outruns all 12 with a chance of about 1e-8.
_PAIRS, _EXAGGERATION, _MARGIN = 12, 4.0, 1.25
# A score that is summed twice differs by several times the steps that a subtraction allows.
_RECOMPUTED = 4.0
# A bound is loose if that of a typical element is this many units in its last place, and this wide.
_LOOSE_STEPS, _LOOSE_SHARE = 24, 2.0**-12


class Jitter:
    def __init__(self, seed: int, sign: int) -> None:
        self._signs, self._size = Signs(seed), sign * _EXAGGERATION

    def applied(self, estimate: Estimate) -> Estimate:
        """With its errors in its value. Drift both scales every element and wanders."""
        if estimate.is_exact or not estimate.value.is_floating_point():
            return estimate
        value, (noise, drift) = estimate.value, estimate.errors()
        scaling, shifting = self._signs((2,), value.device)
        error = (noise.sqrt() + drift) * self._signs(value.shape, value.device)
        error += drift * value.sign() * scaling
        if estimate.shift is not None:
            error += estimate.shift * shifting
        return Estimate(value.add_(finite(error), alpha=self._size))

    def kept(self, packet: Any, estimate: Any) -> Estimate | None:
        """For exp(score − maximum), whose errors stay errors, so that each reader draws its own.

        A kernel may compute its scores again for the backward pass, and sum them in another order.
        """
        if packet is aten.exp and estimate.drift is not None:
            return replace(estimate, drift=estimate.drift * _RECOMPUTED)
        return estimate if packet is aten.sub else None


def is_loose(estimate: Estimate, dtype: torch.dtype) -> bool:
    if estimate.is_exact or not dtype.is_floating_point:
        return False
    sized = (estimate.value != 0) & estimate.value.isfinite()
    widest = max(_LOOSE_STEPS * torch.finfo(dtype).eps, _LOOSE_SHARE)
    return bool(
        2 * (sized & (estimate.reach() > estimate.value.abs() * widest)).sum() > sized.sum()
    )


def tightened(
    estimates: Mapping[str, Estimate], run: Callable[[Jitter], Mapping[str, Estimate]]
) -> dict[str, Estimate]:
    """Those of the estimates that sampling makes tighter."""
    samples = {name: _Samples(estimate) for name, estimate in estimates.items()}
    for seed in range(_PAIRS):
        for sign in (1, -1):
            results = run(jitter := Jitter(seed, sign))
            for name, sample in samples.items():
                sample.add(jitter.applied(results[name].map(Tensor.clone)).value)
    found = {name: sample.estimate() for name, sample in samples.items()}
    return {name: estimate for name, estimate in found.items() if estimate is not None}


class _Samples:
    def __init__(self, by_rules: Estimate) -> None:
        self._by_rules = by_rules
        self._moves: list[Tensor] = []

    def add(self, value: Tensor) -> None:
        right = self._by_rules.value
        if value.shape != right.shape:
            value = torch.full_like(right, torch.nan)
        self._moves.append((value - right).masked_fill_(~right.isfinite(), 0).bfloat16())

    def estimate(self) -> Estimate | None:
        rules, value = self._by_rules, self._by_rules.value
        reach = torch.zeros_like(value)
        for up, down in zip(self._moves[::2], self._moves[1::2], strict=True):
            # What opposite runs have in common came from jumps, which exaggeration leaves as large.
            move = torch.maximum(up.abs(), down.abs()) + 2 * (up + down).abs()
            reach = torch.maximum(reach, move.double().nan_to_num_(torch.inf))
        if value.dim():
            # An element that every run happened to leave near its value is like its neighbours.
            reach = torch.maximum(reach, reach.median(-1, keepdim=True).values * (reach > 0) / 2)
        reach *= _MARGIN
        tighter = (reach > 0) & (reach < rules.reach())
        if 2 * (tighter & (2 * reach < rules.reach())).sum() <= (reach > 0).sum():
            return None
        share = 1.0 if rules.noise is None else self._bias(tighter / reach, tighter.sum())
        noise, drift = rules.errors()
        noise = noise.where(~tighter, (reach * ((1 - share) / DEVIATIONS)).square_())
        drift = drift.where(~tighter, reach * share)
        return Estimate(value, None if rules.noise is None else noise, drift)

    def _bias(self, weights: Tensor, count: Tensor) -> float:
        """The largest mean error of any run, as a share of the bound."""
        weights, signs = finite(weights), finite(self._by_rules.value.sign())
        means = [
            finite(move * weights * along).sum().abs() / count
            for move in self._moves
            for along in (1, signs)
        ]
        return min(1.0, _MARGIN * torch.stack(means).max().item())
