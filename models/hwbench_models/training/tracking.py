"""The curve that the float64 references give, and how far from it an honest backend can be.

Training amplifies rounding by an amount that depends on the data. So the bound is measured, by
training again with errors of float32's size on every operation.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

import hwbench
from hwbench_models.config import Config
from hwbench_models.parity.bounds import USUAL, Disturbed
from hwbench_models.training.trainer import Trainer
from hwbench_models.transformer import References

QUANTITIES = ("loss", "gradient norm")
_RUNS = 3
# The bound is this many times the furthest that any run has strayed so far, plus the least.
_MARGIN, _LEAST = 10.0, 2e-6
_WIDEST_USEFUL = 0.01
# A loss that ends this many times above its start is not the luck of a few batches.
_DIVERGED = 1.5


class _InPlaceReferences(References):
    def adamw(self, **arguments: Any) -> Tensor:
        *changed, norm = hwbench.reference("adamw", **arguments)
        for name, values in zip(("params", "m", "v"), changed, strict=True):
            torch._foreach_copy_(arguments[name], values)
        return norm


_HOST = cast(hwbench.OpenBackend, SimpleNamespace(ops=_InPlaceReferences(), device="cpu"))


class _ReferenceTrainer(Trainer):
    _dtype = torch.float64


@dataclass(frozen=True)
class ReferenceCurve:
    """A row of `QUANTITIES` for each step, until the bound is too wide to tell anything."""

    values: Tensor
    bounds: Tensor

    def ratios(self, curve: Tensor) -> Tensor:
        """Each error over its bound."""
        errors = (curve[: len(self.values)] - self.values).abs()
        return (errors / self.bounds).nan_to_num(torch.inf, torch.inf)


def reference_curve(
    config: Config,
    batches: Iterable[Tensor],
    arithmetic: hwbench.Arithmetic = USUAL,
    **settings: Any,
) -> ReferenceCurve:
    exact, *others = (_ReferenceTrainer(_HOST, config, **settings) for _ in range(1 + _RUNS))
    disturbed, strayed = Disturbed(arithmetic), torch.zeros(len(QUANTITIES), dtype=torch.float64)
    values, bounds = [], []
    for batch in batches:
        ids, targets = batch[:, :-1], batch[:, 1:]
        value = torch.stack(exact.step(ids, targets))
        for other in others:
            with disturbed:
                found = torch.stack(other.step(ids, targets))
            strayed = strayed.maximum((found / value - 1).abs())
        relative = _MARGIN * strayed + _LEAST
        if not (relative <= _WIDEST_USEFUL).all():
            break
        values.append(value.tolist())
        bounds.append((value * relative).tolist())
    return ReferenceCurve(
        *(torch.tensor(rows, dtype=torch.float64).view(-1, 2) for rows in (values, bounds))
    )


def shows_learning(
    reference: ReferenceCurve, config: Config, batches: Iterable[Tensor], seed: int
) -> bool:
    """Whether a backend that never changed the weights would be well outside the bounds."""
    frozen = _ReferenceTrainer(_HOST, config, seed=seed, lr=0.0)
    for value, bound, batch in zip(reference.values, reference.bounds, batches, strict=False):
        found = torch.stack(frozen.step(batch[:, :-1], batch[:, 1:]))
        if ((found - value).abs() > 2 * bound).any():
            return True
    return False


def divergence(losses: Tensor, config: Config, batches: Iterable[Tensor], **settings: Any) -> str:
    """For the steps that have no bound: why the loss ends too high, if it does.

    Only then is the reference trained to the end, since these settings may make any backend do so.
    """
    start, end = float(losses[0]), _ending(losses)
    if end <= _DIVERGED * start:
        return ""
    exact = _ReferenceTrainer(_HOST, config, **settings)
    usual = torch.stack([exact.step(batch[:, :-1], batch[:, 1:])[0] for batch in batches])
    rose = f"the loss rose from {start:.4g} to {end:.4g}"
    if not (usual.max() <= _DIVERGED * start and _ending(usual) < start):
        raise hwbench.UsageError(f"{rose}, and the reference is unstable too. Try a lower --lr")
    return f"{rose}, where the reference's fell to {_ending(usual):.4g}"


def _ending(losses: Tensor) -> float:
    return float(losses[-max(1, len(losses) // 10) :].median())
