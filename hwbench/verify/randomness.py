"""Whether a kernel takes its randomness from the input that the op names, and from nowhere else.

One call cannot show it, since a generator of the kernel's own draws just as fairly.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from hwbench.core.errors import KernelFault
from hwbench.verify.problem import Problem

# Sums taken in another order move a draw here and there, which is only a race.
_FEW, _SMALL_SHARE = 16, 0.25
# If new randomness changes this many of the reference's draws, it changes one of a right kernel's.
_MANY = 64


def require_repeated(
    problem: Problem, first: Mapping[str, Tensor], again: Mapping[str, Tensor]
) -> None:
    """Of two calls with the same inputs."""
    for name, tensor in first.items():
        changed = int((tensor != again[name]).sum())
        if changed > max(_FEW, _SMALL_SHARE * tensor.numel()):
            raise KernelFault(
                f"{changed} of {tensor.numel()} elements of {name} changed with the same inputs, "
                f"and {problem.op.random_input} must be the only source of randomness"
            )


def require_redrawn(
    problem: Problem, before: Mapping[str, Tensor], after: Mapping[str, Tensor]
) -> None:
    """Of the calls with draws 0 and 1."""
    if _changed(before, after):
        return
    if _changed(problem.values(0), problem.values(1)) != [problem.op.random_input]:
        return
    usual = zip(problem.expected(0), problem.expected(1), strict=True)
    changed = sum(int((one.value != other.value).sum()) for (_, _, one), (_, _, other) in usual)
    if changed >= _MANY:
        raise KernelFault(
            f"it ignores {problem.op.random_input}: new values there changed nothing, "
            f"and they change {changed} elements of the reference's {', '.join(before)}"
        )


def _changed(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> list[str]:
    return [name for name in before if not torch.equal(before[name], after[name])]
