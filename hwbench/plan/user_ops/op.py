"""An op that was derived from a user's function. Reading this module does not load torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hwbench.core.case import Case
from hwbench.core.op import Op
from hwbench.core.signature import misfit

if TYPE_CHECKING:
    from torch import Tensor

    from hwbench.plan.user_ops.calling import AdaptedKernel
    from hwbench.plan.user_ops.samples import Samples

HOST_PARAMETERS = ("values", "layout", "only", "grad", "tf32", "special", "history", "incoming")
BASELINE = "torch"
"""The kernel that is the reference itself, run as its author would."""


@dataclass(frozen=True, kw_only=True, eq=False)
class UserOp(Op):
    samples: Samples
    draw: Callable[[Case, int, str], dict[str, Tensor]]
    """All of a case's inputs together, from a seed and on a torch device."""
    adapted: Callable[[Callable[..., Any], str], AdaptedKernel]
    """A kernel that is called as the reference is, for a torch device."""
    baseline: Callable[[str], AdaptedKernel]
    least_traffic: Callable[[Case], tuple[int, int]]
    """The bytes that the reference has to read, its weights among them, and to write."""


def misfit_as(function: Callable[..., Any], op: Op) -> str | None:
    """Why the function cannot be called as a kernel of this op, if it cannot."""
    return op.adapted(function, "cpu").misfit() if isinstance(op, UserOp) else misfit(function, op)
