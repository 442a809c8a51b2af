"""Runs a user's reference as its author would: in the case's own dtype, as if it were a kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch

from hwbench.core.case import Case
from hwbench.core.device import Device, host_judged_as
from hwbench.core.errors import Declined, KernelCrash, KernelFault, Unavailable
from hwbench.core.external import ExternalDevice
from hwbench.core.global_state import GlobalState
from hwbench.core.op import MADE
from hwbench.core.phases import PhaseError, kernel_code
from hwbench.plan.user_ops.op import UserOp
from hwbench.results.records import Result
from hwbench.verify.compare import Mismatch
from hwbench.verify.problem import Problem
from hwbench.verify.trial import Trial

_FAR_WORSE = 10
_AS_MADE = {"values": MADE, "layout": "contiguous", "special": "none", "incoming": "normal"}


@contextmanager
def as_baseline(op: UserOp, case: Case, device: Device) -> Iterator[None]:
    """With TF32 where the case allows it, and nowhere else. cuDNN would use it unasked."""
    with op.samples.function.scope(), GlobalState(device.torch_device).in_place():
        torch.backends.cudnn.allow_tf32 = case["tf32"]
        torch.set_float32_matmul_precision("high" if case["tf32"] else "highest")
        yield


def excuse_if_reference_fails(
    trial: Trial, outcome: Exception, result: Result, simulated: bool
) -> None:
    """No kernel is held to values or a layout that hwbench derived, and the reference cannot take.

    It raises `Unavailable` for such a case. On the inputs as made, the kernel's failure stands.
    """
    problem = trial.problem
    if simulated or isinstance(problem.device, ExternalDevice):
        problem = Problem(problem.op, problem.case, problem.seed, host_judged_as(problem.device))
    own = _outcome_of_reference(problem, trial)
    if isinstance(own, KernelCrash):
        # These say nothing of the case.
        if isinstance(own.__cause__, NotImplementedError | torch.OutOfMemoryError):
            return
        finding = f"the reference itself raises {own}"
    elif isinstance(own, Mismatch) and isinstance(outcome, Mismatch):
        if outcome.ratio > _FAR_WORSE * own.ratio:
            return
        finding = f"the reference itself, run in {problem.case['dtype']}, is outside the bound"
    else:
        return
    if any(problem.case.parameters.get(name, usual) != usual for name, usual in _AS_MADE.items()):
        raise Unavailable(f"left out: {finding}")
    result.notes.append(f"{finding} here too")


def _outcome_of_reference(problem: Problem, failed: Trial) -> Exception | None:
    op = cast(UserOp, problem.op)
    reference = op.baseline(problem.device.torch_device)
    scope = partial(as_baseline, op, problem.case, problem.device)
    try:
        with scope(), kernel_code():
            reference.prepare(problem.arguments)
        Trial(problem, reference, failed.tolerance, scope).verify()
    except (KernelFault, KernelCrash) as outcome:
        return outcome
    except (Declined, Unavailable, PhaseError):
        return None
    return None
