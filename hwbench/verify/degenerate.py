"""What is right where the usual answer runs out: on empty tensors, and where an op is undefined."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from hwbench.core.dtypes import torch_dtype
from hwbench.core.errors import Unavailable
from hwbench.core.phases import PhaseError
from hwbench.core.specials import MAGNITUDES
from hwbench.verify.answers import Answers, Piece
from hwbench.verify.bounds import rounding
from hwbench.verify.bounds.rounding import Estimate
from hwbench.verify.tensors import CaseTensors


def empty_answers(answers: Answers, values: Mapping[str, Tensor]) -> Iterator[Piece]:
    """For a case with a size of 0. A sum of nothing is exact, so no bound needs deriving."""
    specs, found = answers.specs, {}
    if any(spec.numel for spec in specs.outputs.values()):
        if specs.op.answer:
            yield from (piece for piece in answers.pieces(values) if piece[2].value.numel())
            return
        found = answers.plain_outputs(values)
    for name, spec in specs.judged.items():
        if spec.numel:
            # No output depends on an input that is left, so its gradient is zero.
            value = found.get(name, torch.zeros(spec.shape)).to(answers.home, torch.float64)
            yield name, 0, rounding.stored(Estimate(value), torch_dtype(spec.dtype))


def where_undefined(
    specs: CaseTensors, pieces: Callable[[], Iterable[Piece]], got: Mapping[str, Tensor]
) -> Iterator[Piece]:
    """The right answers nearest to `got`, where special inputs make the reference give NaN.

    NaN and zero are both right in such an output, and in the gradients behind it. What the
    reference alone fails to give is not judged: an overflow of float64, or the 0·∞ that autograd
    meets at the root of 0.
    """
    overflows, undefined = specs.special in MAGNITUDES, False
    for name, first, estimate in _or_skipped(pieces):
        value = estimate.value
        missing = ~value.isfinite() if overflows else value.isnan()
        if name in specs.outputs and not overflows:
            undefined = undefined or bool(missing.any())
        if name in got and (undefined or missing.any()):
            found = got[name].detach()
            found = (found[first : first + len(value)] if value.dim() else found).to(value)
            if name in specs.outputs:
                free = missing if overflows else missing & (found == 0)
            elif undefined and not missing.all():
                free = (missing | (value == 0)) & (found.isnan() | (found == 0))
            else:
                free = missing
            estimate = Estimate(found.where(free, value), *estimate.errors(), estimate.bitwise)
        yield name, first, estimate


def _or_skipped(pieces: Callable[[], Iterable[Piece]]) -> Iterator[Piece]:
    try:
        yield from pieces()
    except PhaseError as error:
        raise Unavailable(f"{error.culprit} does not take these values: {error.cause}") from None
