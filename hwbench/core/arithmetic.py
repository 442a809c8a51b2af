"""What a backend declares of its chip's arithmetic, which enters every bound on that device."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal

from hwbench.core.dtypes import FLOAT_DTYPES
from hwbench.core.errors import UsageError, unknown

Rounding = Literal["nearest", "toward_zero"]
SpecialFunction = Literal["exp", "log", "division", "sqrt"]

_ULP = 2.0**-23
# Every bound allows the first. The second is the precision of bfloat16.
_USUAL_ULPS, _MOST_ULPS = 2, 1 << 16
_FUNCTIONS: tuple[SpecialFunction, ...] = ("exp", "log", "division", "sqrt")
_LEAST_NORMAL = {"float16": 2.0**-14, "bfloat16": 2.0**-126, "float32": 2.0**-126}


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """Where a chip is less exact than bounds assume. The defaults declare nothing."""

    flushed_subnormals: Sequence[str] = ()
    """The dtypes whose subnormals may become zero, whenever they are read or written."""
    exp_ulps: float = _USUAL_ULPS
    """The largest error of a float32 result, in units of 2⁻²³ of it. So are the next three."""
    log_ulps: float = _USUAL_ULPS
    division_ulps: float = _USUAL_ULPS
    sqrt_ulps: float = _USUAL_ULPS
    matmul_accumulator: Rounding = "nearest"
    """How the float32 total of a matrix product or a convolution rounds."""
    sum_accumulator: Rounding = "nearest"
    """How that of any other sum does."""

    def __post_init__(self) -> None:
        given = self.flushed_subnormals
        dtypes = [given] if isinstance(given, str) else given
        if not isinstance(dtypes, list | tuple | set):
            raise UsageError(f'flushed_subnormals lists dtypes, as ["float16"] does, not {given!r}')
        for dtype in dtypes:
            if dtype not in FLOAT_DTYPES:
                raise unknown("dtype in flushed_subnormals", dtype, FLOAT_DTYPES)
        object.__setattr__(self, "flushed_subnormals", tuple(sorted(set(dtypes))))
        for function in _FUNCTIONS:
            ulps = self._ulps(function)
            if not (isinstance(ulps, Real) and 0 <= float(ulps) <= _MOST_ULPS):
                raise UsageError(
                    f"{function}_ulps must be a number from 0 to {_MOST_ULPS}, not {ulps!r}"
                )
        for name in ("matmul_accumulator", "sum_accumulator"):
            if getattr(self, name) not in ("nearest", "toward_zero"):
                raise unknown(name, getattr(self, name), ("nearest", "toward_zero"))

    def __str__(self) -> str:
        """Empty if it changes no bound."""
        flushed = " and ".join(self.flushed_subnormals)
        said = [f"{flushed} subnormals are flushed"] if flushed else []
        said += [
            f"{function} errs by up to {self._ulps(function):g} ulp"
            for function in _FUNCTIONS
            if self.extra_error(function)
        ]
        for what, matmul in (("matmuls", True), ("sums", False)):
            said += [f"{what} accumulate toward zero"] if self.truncation(1, matmul) else []
        return "; ".join(said)

    def extra_error(self, *functions: SpecialFunction) -> float:
        """The relative error that these add, one after another, beyond their usual 2 ulp each."""
        return sum(max(0.0, self._ulps(function) - _USUAL_ULPS) for function in functions) * _ULP

    def truncation(self, terms: int, matmul: bool = False) -> float:
        """What a sum of so many terms may lose, relative to its running total's mean size."""
        rounding = self.matmul_accumulator if matmul else self.sum_accumulator
        return terms * _ULP if rounding == "toward_zero" else 0.0

    def flushed_below(self, dtype: object) -> float:
        """Smaller values of this dtype, torch's or its name, may become zero. 0 if none may."""
        name = str(dtype).removeprefix("torch.")
        return _LEAST_NORMAL[name] if name in self.flushed_subnormals else 0.0

    def _ulps(self, function: SpecialFunction) -> float:
        return getattr(self, f"{function}_ulps")


USUAL = Arithmetic()
