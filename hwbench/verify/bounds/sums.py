"""Rules for sums and running products, in float32 and in any order."""

import math
from typing import Any

import torch
from torch import Tensor

from hwbench.core.arithmetic import Arithmetic
from hwbench.verify.bounds.operators import RULES, Call, aten, leaves
from hwbench.verify.bounds.rounding import (
    DEVIATIONS,
    FLOAT32_STEP,
    UNIT,
    Estimate,
    finite,
    plus,
    stored,
)
from hwbench.verify.bounds.selections import monotonic, moved

REPLAYED_SUMS = 16


@RULES.register("sum mean")
def _reduced(call: Call) -> Any:
    terms, named = call.args[0], call.named
    shape = terms.value.shape
    if not shape or not terms.value.numel():
        return Estimate(call.on_values(), *([] if shape else [terms.noise, terms.drift]))
    summed = sorted(axis % len(shape) for axis in named.get("dim") or range(len(shape)))
    kept = [axis for axis in range(len(shape)) if axis not in summed]
    count = math.prod(shape[axis] for axis in summed)
    rows = terms.map(lambda part: part.permute(kept + summed).reshape(-1, count))
    total = _summed(rows, call.arithmetic)
    if call.func.overloadpacket is aten.mean:
        noise = None if total.noise is None else total.noise / count**2
        total = Estimate(total.value / count, noise, total.errors()[1] / count)
    keep = named.get("keepdim")
    sizes = [size if axis in kept else 1 for axis, size in enumerate(shape) if keep or axis in kept]
    return stored(total.map(lambda part: part.reshape(sizes)), call.dtype)


def _summed(terms: Estimate, arithmetic: Arithmetic) -> Estimate:
    """The sum of each row."""
    total = terms.value.sum(-1)
    scale = total.abs() + torch.linalg.vector_norm(terms.value, dim=-1)
    replayed = terms.value[spread_over(len(total), REPLAYED_SUMS)]
    drift = scale * accumulation_error(replayed, arithmetic)
    if terms.drift is not None:
        sizes = torch.linalg.vector_norm(terms.value, 1, dim=-1)
        drift += summed_drift(total, sizes, terms.drift.sum(-1), terms.drift.square().sum(-1))
    return Estimate(total, None if terms.noise is None else terms.noise.sum(-1), drift)


@RULES.register("embedding_dense_backward")
def _added_by_index(call: Call) -> Any:
    """Row r is the sum of the rows of the gradient whose index is r."""
    terms, index, rows, padding, by_frequency = call.args
    if by_frequency:
        return NotImplemented
    index, terms = index.flatten(), terms.map(lambda part: part.reshape(-1, part.shape[-1]))

    def total(parts: Tensor) -> Tensor:
        return call.func(parts, index, rows, padding, False)

    value = total(terms.value)
    scale = total(terms.value.square()).sqrt_().add_(value.abs())
    longest = terms.value[index == index.bincount().argmax()].T
    replayed = longest[spread_over(len(longest), REPLAYED_SUMS)]
    drift = scale.mul_(accumulation_error(replayed, call.arithmetic))
    noise, inherited = (None if e is None else total(e) for e in (terms.noise, terms.drift))
    return stored(Estimate(value, noise, plus(drift, inherited)), call.dtype)


@RULES.register(
    "scatter_add index_add index_put _index_put_impl _unsafe_index_put cumsum col2im "
    "unfold_backward upsample_nearest1d_backward upsample_nearest2d_backward "
    "upsample_nearest3d_backward"
)
def accumulated(call: Call) -> Any:
    """Each element of the result is a sum of elements of the arguments."""
    if call.kwargs.get("alpha", 1) != 1:
        return NotImplemented
    sums = moved(call)
    if not sums.value.numel() or not call.named.get("accumulate", True):
        return sums
    most = int(call.on(lambda e: (e.value != 0).double()).max())
    if most <= 1:
        return sums
    # As many typical terms as the longest sum has.
    terms = leaves(Estimate, call.args)[-1].value
    if call.func.overloadpacket is aten.cumsum:
        terms = terms.movedim(call.args[1], -1).reshape(-1, terms.shape[call.args[1]])
        terms = terms[spread_over(len(terms), REPLAYED_SUMS)]
    else:
        terms = cycled(terms, most)[None]
    scale = call.on(lambda e: e.value.square()).sqrt_().add_(sums.value.abs())
    drift = plus(scale.mul_(accumulation_error(terms, call.arithmetic)), sums.drift)
    return stored(Estimate(sums.value, sums.noise, drift), call.dtype)


@RULES.register("prod cumprod")
def _multiplied_out(call: Call) -> Any:
    """Relative errors add up. Taken as a difference of products, that holds at a zero too."""
    terms, value = call.args[0], call.on_values()
    size = terms.value.abs()
    wider = size * (1 + FLOAT32_STEP) + terms.errors()[1]
    drift = call.on(lambda _: wider) - value.abs()
    noise = terms.noise
    if noise is not None:
        noise = (call.on(lambda _: size.square() + terms.errors()[0]) - value.square()).clamp_(
            min=0
        )
    return stored(Estimate(value, noise, drift), call.dtype)


@RULES.register("logcumsumexp")
def _log_of_running_sum(call: Call) -> Any:
    """A kernel may round the logarithm after every term, or the sum."""
    terms, axis = call.args
    estimate = monotonic(lambda moved: call.func(moved, axis), [terms], call.on_values())
    count = terms.value.shape[axis] if terms.value.dim() else 1
    error = (estimate.value.abs() + 1) * (DEVIATIONS * math.sqrt(count) * FLOAT32_STEP)
    return stored(Estimate(estimate.value, estimate.noise, plus(error, estimate.drift)), call.dtype)


def cycled(terms: Tensor, count: int) -> Tensor:
    """The first `count` elements, going round again if there are fewer."""
    flat = terms.reshape(-1)
    return flat[torch.arange(count, device=flat.device) % len(flat)]


def summed_drift(total: Tensor, sizes: Tensor, drifts: Tensor, squares: Tensor) -> Tensor:
    """The share of drift that the terms have in common scales the total. The rest wanders."""
    common = finite(total.abs() / sizes) * drifts
    return torch.minimum(drifts, common + squares.sqrt())


def accumulation_error(terms: Tensor, arithmetic: Arithmetic, matmul: bool = False) -> float:
    """The error of one running float32 total over each row, relative to |Σt| + √Σt².

    Roundings usually wander, and grow as √n. Equal terms, or terms too small for the total, err the
    same way each time, so the honest sum is also replayed on these very terms. It is replayed at
    several step sizes, since a kernel may scale its terms first.
    """
    terms = finite(terms.clone())
    running = terms.cumsum(-1)
    scale = running[:, -1].abs() + torch.linalg.vector_norm(terms, dim=-1)
    step = running.abs().amax(-1, keepdim=True) * FLOAT32_STEP
    steps = step * terms.new_tensor([1.0, 0.87, 0.76, 0.66, 0.57, 0.5])[:, None, None]
    lost = ((terms / steps).round_().mul_(steps) - terms).sum(-1).abs_()
    replayed = finite(lost / scale).max().item()
    error = max(DEVIATIONS * math.sqrt(terms.shape[-1]) * UNIT, 2 * replayed)
    if cut := arithmetic.truncation(terms.shape[-1], matmul):
        # A total that climbs and comes back loses more than its end suggests.
        error += cut * max(1.0, finite(running.abs().mean(-1) / scale).max().item())
    return error


def spread_over(length: int, count: int) -> slice:
    return slice(None, None, -(-length // count))
