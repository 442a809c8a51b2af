"""Rules for operations that pick elements: by position, or by size."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hwbench.verify.bounds.operators import RULES, Call, aten, each, leaves
from hwbench.verify.bounds.pointwise import as_estimate, jumped
from hwbench.verify.bounds.rankings import Ranking
from hwbench.verify.bounds.rounding import DEVIATIONS, Estimate, finite

MOVES = (
    "clone cat stack flip roll repeat index _unsafe_index index_select gather take embedding tril "
    "triu slice_backward select_backward diagonal_backward diag_embed slice_scatter select_scatter "
    "diagonal_scatter as_strided_scatter constant_pad_nd masked_select masked_scatter index_copy "
    "index_fill fill scatter im2col pixel_shuffle pixel_unshuffle channel_shuffle "
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
    "replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "max_unpool2d max_unpool3d"
)


@RULES.register(MOVES)
def moved(call: Call) -> Any:
    """An operation that only places elements does the same to their errors."""
    named = call.named
    if named.get("reduce"):
        return NotImplemented
    values = call.on_values()
    estimates = leaves(Estimate, call.args)
    filler = named.get("value")
    filled = as_estimate(filler, values, call.dtype) if isinstance(filler, float | int) else None

    def errors(part: Callable[[Estimate], Tensor | None]) -> Tensor | None:
        own = None if filled is None else part(filled)
        if own is None and all(part(estimate) is None for estimate in estimates):
            return None

        def of(estimate: Estimate) -> Tensor:
            error = part(estimate)
            return torch.zeros_like(estimate.value) if error is None else error

        given = each(Estimate, of, named)
        if filled is not None:
            given["value"] = 0.0 if own is None else own.item()
        return call.func(**given)

    estimate = Estimate(values, errors(lambda e: e.noise), errors(lambda e: e.drift))
    return with_doubtful_index(call, estimate)


def with_doubtful_index(call: Call, estimate: Estimate) -> Estimate:
    """Where the position of a maximum is in doubt, so is what is read or written through it."""
    packet = call.func.overloadpacket
    if packet not in (aten.gather, aten.scatter, aten.scatter_add):
        return estimate
    whole, axis, index = call.args[:3]
    if (doubt := call.doubt(index)) is None:
        return estimate
    if (jump := _jump_within_runs(call, estimate)) is not None:
        return jumped(estimate, finite(jump), call.dtype.itemsize < 4)
    if packet is aten.gather:
        span = whole.value.amax(axis, keepdim=True) - whole.value.amin(axis, keepdim=True)
        jump = span.gather(axis, torch.zeros_like(index)) * (doubt > 0)
    else:
        placed = as_estimate(call.args[3], estimate.value, call.dtype).value
        placed = placed[tuple(map(slice, index.shape))] if placed.dim() else placed
        sizes = placed.abs() * (doubt > 0)
        largest = 2 * sizes.amax(axis, keepdim=True)
        jump = torch.zeros_like(estimate.value.narrow(axis, 0, 1))
        jump = jump.scatter(axis, torch.zeros_like(index.narrow(axis, 0, 1)), largest)
    return jumped(estimate, finite(jump).expand_as(estimate.value), call.dtype.itemsize < 4)


def _jump_within_runs(call: Call, estimate: Estimate) -> Tensor | None:
    """Where the index is a sort's own, and is used along the same axis of the same shape."""
    whole, axis, index = call.args[:3]
    ranking = next((r for r in call.rankings[::-1] if r.gave(index)), None)
    if not ranking or ranking.runs is None or (ranking.axis - axis) % index.dim():
        return None
    if (ranking.keys.shape, ranking.index.shape) != (whole.value.shape, index.shape):
        return None
    packet, now = call.func.overloadpacket, estimate.value
    low, high, members = ranking.rivals(ranking.positions, whole.value, whole.reach())
    if packet is aten.gather:
        low, high, members = (part.gather(axis, index) for part in (low, high, members))
        return torch.maximum(high - now, now - low) * (members > 1)
    placed = as_estimate(call.args[3], now, call.dtype).map(
        lambda part: (
            part[tuple(map(slice, index.shape))] if part.dim() else part.expand(index.shape)
        )
    )
    low, high, count = ranking.rivals(index, placed.value, placed.reach())
    base = whole.value if packet is aten.scatter_add else 0
    jump = torch.maximum(base + high - now, now - base - low)
    # `topk` may have cut the run short, and then any of its members may be left out.
    left_out = ((whole.value - now).abs() + whole.reach()) * (count < members)
    return torch.maximum(jump, left_out) * ((members > 1) & (count > 0))


def monotonic(select: Callable[..., Tensor], parts: Sequence[Estimate], value: Tensor) -> Estimate:
    """For a result that never falls as an argument rises. Only what could be chosen counts."""

    def largest_move(steps: Sequence[Tensor]) -> Tensor:
        up, down = (
            select(
                *(part.value.add(step, alpha=sign) for part, step in zip(parts, steps, strict=True))
            )
            for sign in (1, -1)
        )
        return finite(torch.maximum(up - value, value - down))

    if all(part.is_exact for part in parts):
        return Estimate(value)
    drift = largest_move([part.errors()[1] for part in parts])
    if all(part.noise is None for part in parts):
        return Estimate(value, None, drift)
    reach = largest_move([part.reach() for part in parts])
    return Estimate(value, reach.sub_(drift).div_(DEVIATIONS).square_(), drift)


@RULES.register("maximum minimum fmax fmin relu amax amin")
def _extreme(call: Call) -> Any:
    def select(*values: Tensor) -> Tensor:
        given = iter(values)
        return call.on(lambda _: next(given))

    return monotonic(select, leaves(Estimate, call.args), call.on_values())


@RULES.register("clamp clamp_min clamp_max hardtanh")
def _clamped(call: Call) -> Any:
    value, named = call.on_values(), call.named
    limits = [named.get(end, named.get(f"{end}_val")) for end in ("min", "max")]
    limits = [
        far if at is None else at for at, far in zip(limits, (-torch.inf, torch.inf), strict=True)
    ]
    parts = [as_estimate(part, value, call.dtype) for part in (call.args[0], *limits)]
    return monotonic(torch.clamp, parts, value)


@RULES.register("max min median kthvalue sort topk cummax cummin")
def _ranked(call: Call) -> Any:
    terms, *options = call.args
    found = call.on_values()
    if isinstance(found, Tensor):
        return _extreme(call)
    values, index = found
    estimate = monotonic(lambda v: call.func(v, *options, **call.kwargs)[0], [terms], values)
    axis = call.named["dim"]
    if not terms.value.dim() or call.func.overloadpacket in (aten.cummax, aten.cummin):
        return estimate, index
    if call.func.overloadpacket in (aten.max, aten.min):
        return estimate, _position_of_extreme(terms, axis, index)
    doubt, runs = _doubt_in_order(terms, axis, index, bool(call.named.get("stable")))
    ranking = Ranking(index, axis, terms.value, terms.reach(), estimate.reach(), runs)
    return estimate, Estimate(index, None, doubt, ranking=ranking)


@RULES.register("argmax argmin")
def _position(call: Call) -> Any:
    terms, axis = call.args[0], call.named["dim"]
    if axis is None or not terms.value.dim():
        terms, axis = terms.map(torch.flatten), 0
    return _position_of_extreme(terms, axis, call.on_values())


def _position_of_extreme(terms: Estimate, axis: int, index: Tensor) -> Estimate:
    """It may be off by as far as the furthest element that could win. The first of equals wins."""
    if terms.is_exact:
        return Estimate(index)
    value, reach = terms.value.movedim(axis, -1), terms.reach().movedim(axis, -1)
    at = index.reshape(*value.shape[:-1], 1)
    close = (value - value.gather(-1, at)).abs() < reach + reach.gather(-1, at)
    distance = (torch.arange(value.shape[-1], device=at.device) - at).abs()
    doubt = (distance * close).amax(-1).double().view(index.shape)
    return Estimate(index, None, doubt, ranking=Ranking(index, axis, terms.value, terms.reach()))


def _doubt_in_order(
    terms: Estimate, axis: int, index: Tensor, stable: bool
) -> tuple[Tensor, Tensor]:
    """An element may change places with a neighbour. So may equals, unless the sort is stable."""
    value, order = terms.value.movedim(axis, -1).sort()
    reach = terms.reach().movedim(axis, -1).gather(-1, order)
    gap, room = value.diff(), reach[..., 1:] + reach[..., :-1]
    close = gap < room if stable else (gap <= room) | (value[..., 1:] == value[..., :-1])
    pad = torch.nn.functional.pad
    doubtful = torch.zeros_like(order).scatter(
        -1, order, (pad(close, (1, 0)) | pad(close, (0, 1))).long()
    )
    at = index if index.dim() == value.dim() else index.unsqueeze(axis)
    doubt = doubtful.movedim(-1, axis).gather(axis, at).reshape(index.shape) * (value.shape[-1] - 1)
    runs = torch.zeros_like(order).scatter(-1, order, pad(~close, (1, 0)).cumsum(-1))
    return doubt.double(), runs.movedim(-1, axis)
