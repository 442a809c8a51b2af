"""Whether two kernels that have each passed give the same bytes."""

from collections.abc import Sequence

from hwbench.core.errors import KernelFault
from hwbench.verify.compare import first_difference
from hwbench.verify.trial import Trial


class NotBitwise(KernelFault):
    def __init__(self, how: str) -> None:
        super().__init__(f"not bitwise equal: {how}")


def require_same_bits(trials: Sequence[Trial], kernels: Sequence[str]) -> None:
    for trial, kernel in zip(trials, kernels, strict=True):
        if trial.deterministic is False:
            raise NotBitwise(f"{kernel} differs from itself from call to call")
    first, second = (trial.accepted for trial in trials)
    for draw in first.keys() & second.keys():
        for name, tensor in first[draw].items():
            if difference := first_difference(tensor, second[draw][name]):
                raise NotBitwise(f"{' and '.join(kernels)} differ in {name}, in {difference}")
