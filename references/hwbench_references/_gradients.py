"""What clip_grad_norm and adamw share: lists of tensors, their joint norm, and its bound."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwbench import Arithmetic, Case, Input, UsageError

UNIT = 2.0**-24
SIZES = {"rows": 64, "cols": 1024, "tensors": 4}
# The long side is `rows`, since guard bands grow with `cols`.
EDGE_SIZES = {"rows": [7, 1, 1367], "cols": [13, 1, 1025], "tensors": [2, 1, 9]}
SMALL = {"rows": 7, "cols": 13, "tensors": 3}
MODELS = {"rows": 4096, "cols": 4096, "tensors": 8, "uneven": False}
# Kernels for lists often cut a tensor into chunks of 65,536, and take up to 110 tensors a launch.
PAST_ONE_LAUNCH = [{"rows": 8209, "cols": 17, "tensors": 2}, {"rows": 2, "cols": 3, "tensors": 131}]
_MOST_TENSORS = 4096
_REPLAYED = 1 << 16


def shapes(case: Case) -> list[tuple[int, ...]]:
    rows, cols = case["rows"], case["cols"]
    uneven = [(rows, cols), (cols,), (1,), (rows // 2 + 1, cols + 3), (rows, 1, 3)]
    return list(islice(cycle(uneven if case["uneven"] else uneven[:1]), case["tensors"]))


def gradients(case: Case) -> list[Input]:
    values = case["values"]
    pattern = (lambda normal, _: normal * 0) if values == "zeros" else values
    first, *rest = shapes(case)
    # One NaN in all shows whether it spreads to the other tensors.
    others = "normal" if values == "nan" else pattern
    drawn = partial(Input, dtype=case["dtype"], domain="real")
    return [drawn(first, values=pattern), *(drawn(shape, values=others) for shape in rest)]


def elements(case: Case) -> int:
    return sum(map(math.prod, shapes(case)))


def out_of_range(settings: Mapping[str, Any]) -> str | None:
    if settings.get("tensors", 0) > _MOST_TENSORS:
        return f"tensors must be at most {_MOST_TENSORS}"
    step = settings.get("step", 1)
    if type(step) is not int or step < 1:
        return f"step must be a whole number that counts from 1, not {step!r}"
    for name in ("lr", "beta1", "beta2", "eps", "weight_decay", "max_norm"):
        value, below = settings.get(name, 0), 1 if name.startswith("beta") else math.inf
        if not (isinstance(value, Real) and 0 <= float(value) < below):
            return f"{name} must be a number in [0, {below}), not {value!r}"
    return None


def require_valid(lists: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    if reason := out_of_range(settings):
        raise UsageError(reason)
    for name, given in lists.items():
        if not (isinstance(given, list) and given and all(map(torch.is_tensor, given))):
            raise UsageError(f"{name} must be a list of at least one tensor")
    (leader, first), *others = ((n, [list(t.shape) for t in given]) for n, given in lists.items())
    for name, found in others:
        if len(found) != len(first):
            raise UsageError(f"{name} has {len(found)} tensors, and {leader} has {len(first)}")
        for at in (at for at, shape in enumerate(found) if shape != first[at]):
            raise UsageError(f"{name}[{at}] has shape {found[at]}, and {leader}[{at}] {first[at]}")


def joint_norm(grads: Sequence[Tensor]) -> Tensor:
    return torch.stack([grad.square().sum() for grad in grads]).sum().sqrt()


def scale_for(norm: Tensor, max_norm: float) -> Tensor:
    """A norm of NaN exceeds nothing."""
    return torch.where(norm > (max_norm or math.inf), max_norm / norm, 1.0)


class Clipping:
    """The norm's bound, and the scale that follows from the norm that a kernel found.

    So the slack that a long sum needs does not loosen the bound on each element.
    """

    def __init__(
        self, grads: Sequence[Tensor], max_norm: float, found: Tensor | None, arithmetic: Arithmetic
    ) -> None:
        self.norm = joint_norm([torch.linalg.vector_norm(grad.double()) for grad in grads])
        relative = _sum_error(grads) / 2 + 4 * UNIT
        count = sum(grad.numel() for grad in grads)
        relative += arithmetic.truncation(count) / 2 + arithmetic.extra_error("sqrt")
        self.norm_error = self.norm * relative
        if least := arithmetic.flushed_below(grads[0].dtype):
            kept = joint_norm([grad.double() * (grad.abs() >= least) for grad in grads])
            self.norm_error += self.norm - kept
        near = found is not None and bool((found - self.norm).abs() <= self.norm_error)
        used = found.double() if near and found is not None else self.norm
        slack = 8 * UNIT + (0 if near else relative)
        # A kernel may take the scale from a reciprocal root, apart from the norm.
        slack += arithmetic.extra_error("sqrt", "sqrt", "division")
        self.scale = scale_for(used, max_norm)
        self.scale_error = slack if max_norm and used * (1 + slack) > max_norm else 0.0
        """Relative. It is 0 where clipping has to leave the gradients alone."""


def _sum_error(grads: Sequence[Tensor]) -> float:
    """Of the sum of squares in float32, relative to it.

    Roundings usually wander. Equal terms err the same way each time, so a running total of the
    first terms is replayed too, at several scales.
    """
    count = sum(grad.numel() for grad in grads)
    head = torch.cat([grad.flatten()[:_REPLAYED] for grad in grads])[:_REPLAYED]
    terms = np.outer([1.0, 0.87, 0.76, 0.66, 0.57], head.double().square().numpy(force=True))
    with np.errstate(all="ignore"):
        errors = np.abs(terms.cumsum(1, dtype=np.float32) / terms.cumsum(1) - 1)
    return max(4 * math.sqrt(count) * UNIT, 2 * float(errors[np.isfinite(errors)].max(initial=0)))
