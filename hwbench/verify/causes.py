"""Looks for the likely cause of wrong outputs, by trying each explanation out."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from hwbench.core.phases import KERNEL_OUTCOMES
from hwbench.results.records import Element
from hwbench.verify.answers import Answers, Piece
from hwbench.verify.bounds.rounding import Estimate
from hwbench.verify.buffers import NAN_GUARD
from hwbench.verify.compare import Mismatch, judge
from hwbench.verify.problem import Problem

TF32 = "float32 products are done in TF32, which only a case with tf32=true allows"
FLUSHED = "subnormal numbers are flushed to zero"
NEVER_WRITTEN = "part of an output is never written (the NaN is hwbench's poison)"
READ_FIRST = "an output or workspace is read before it is written (the NaN is hwbench's poison)"
READ_OUTSIDE = "a read lands outside a tensor (the NaN is hwbench's guard band)"
OVERWRITES = "an input is overwritten, which @hwbench.overwrites(NAME) would declare"
SHARED_STATE = "state is shared between calls"

Unpoisoned = Callable[[int], Mapping[str, Tensor]]
"""Calls the kernel with zeros in unwritten memory, and this word in the guard bands."""

# An error far smaller than TF32 would make has another cause.
_LEAST_TF32_RATIO = 0.01


def likely_cause(problem: Problem, fault: Mismatch, unpoisoned: Unpoisoned) -> str | None:
    """Of a failure in a kernel's first call."""
    if math.isnan(fault.worst.got):
        return _poison_cause(fault.worst, unpoisoned)
    return _precision_cause(problem, fault.outputs)


def _poison_cause(worst: Element, unpoisoned: Unpoisoned) -> str | None:
    with suppress(*KERNEL_OUTCOMES):
        found = unpoisoned(NAN_GUARD)[worst.output][tuple(worst.index)].item()
        if not math.isnan(found):
            return READ_FIRST if found else NEVER_WRITTEN
        if not math.isnan(unpoisoned(0)[worst.output][tuple(worst.index)].item()):
            return READ_OUTSIDE
    return None


def _precision_cause(problem: Problem, outputs: Mapping[str, Tensor]) -> str | None:
    """Whether the outputs would be right for a kernel that gives up some precision."""
    if problem.is_empty or problem.answers.are_many:
        return None
    if _ratio(problem, outputs, problem.expected(0, outputs)) <= 1:
        # Only a tolerance of the user's own failed it.
        return None
    values = problem.values(0)
    flushed = {name: _flushed(tensor) for name, tensor in values.items()}
    changed = any(flushed[name] is not values[name] for name in values)
    for pieces in [problem.expected(0, outputs)] + [problem.answers.pieces(flushed)] * changed:
        if _ratio(problem, outputs, _flushed_as(outputs, pieces)) <= 1:
            return FLUSHED
    op, case = problem.op, problem.case
    if op.matrix_dtype and op.matrix_dtype(case) == "float32":
        loose = copy(problem)
        loose.case = replace(case, parameters={**case.parameters, "tf32": True})
        pieces = Answers(loose, problem.answers.home, problem.answers.arithmetic).pieces(values)
        if _LEAST_TF32_RATIO < _ratio(problem, outputs, pieces) <= 1:
            return TF32
    return None


def _ratio(problem: Problem, outputs: Mapping[str, Tensor], pieces: Iterable[Piece]) -> float:
    with suppress(*KERNEL_OUTCOMES):
        return judge(outputs, pieces, None, problem.errors_cancel)
    return math.inf


def _flushed(tensor: Tensor) -> Tensor:
    """The tensor itself, if it holds no subnormal."""
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return tensor
    subnormal = (tensor.abs() < torch.finfo(tensor.dtype).tiny) & (tensor != 0)
    return tensor.masked_fill(subnormal, 0) if subnormal.any() else tensor


def _flushed_as(outputs: Mapping[str, Tensor], pieces: Iterable[Piece]) -> Iterator[Piece]:
    """With zero for each subnormal answer where the kernel has zero."""
    for name, first, estimate in pieces:
        value, got = estimate.value, outputs[name].detach()
        if got.is_floating_point():
            tiny = torch.finfo(got.dtype).tiny
            got = (got[first : first + len(value)] if value.dim() else got).to(value)
            value = got.where((got == 0) & (value.abs() < tiny), value)
        yield name, first, Estimate(value, estimate.noise, estimate.drift, estimate.bitwise)
