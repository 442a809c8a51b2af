"""Errors that pass through Python, in the numbers that `.item()` and `.tolist()` give."""

from dataclasses import replace

import torch
from torch import Tensor

from hwbench.verify.bounds.rounding import Estimate, finite, plus

# `torch.tensor` and item assignment round a number before they hand it on.
_ROUNDED_TO = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_MOST_TYPED_DIGITS = 9


class Scalars:
    """A number is known again by its value."""

    def __init__(self) -> None:
        self._errors: dict[float, float] = {}
        self._worst_relative_error = 0.0

    def __bool__(self) -> bool:
        return bool(self._errors)

    def note(self, estimate: Estimate) -> None:
        if estimate.is_exact or not estimate.value.numel():
            return
        values, errors = estimate.value.flatten().cpu(), estimate.reach().flatten().cpu()
        for dtype in _ROUNDED_TO:
            for value, error in zip(values.to(dtype).tolist(), errors.tolist(), strict=True):
                self._errors[value] = max(error, self._errors.get(value, 0.0))
        # Zero is typed far more often than it is read.
        self._errors.pop(0.0, None)
        relative = finite(errors / values.abs()).max().item()
        self._worst_relative_error = max(self._worst_relative_error, relative)

    def error_of(self, number: float) -> float:
        """One that nobody would type may have been worked out from any of those that were read."""
        if number in self._errors:
            return self._errors[number]
        is_typed = float(f"{number:.{_MOST_TYPED_DIGITS}g}") == number
        return 0.0 if is_typed else abs(number) * self._worst_relative_error

    def in_tensor(self, estimate: Estimate) -> Estimate:
        """For a tensor that was made from Python numbers."""
        if not self._errors or estimate.value.is_complex():
            return estimate
        numbers, places = estimate.value.unique(return_inverse=True)
        errors: Tensor = numbers.new_tensor([self._errors.get(n, 0.0) for n in numbers.tolist()])
        if not errors.any():
            return estimate
        return replace(estimate, drift=plus(errors[places], estimate.drift))
