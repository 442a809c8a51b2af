"""How many digits a dump's files were printed with, as far as their values show it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hwbench_models.parity.dump import Dump

_ENOUGH_DIGITS = 6
_VALUES_LOOKED_AT = 256
# Fewer different values may be round by nature, as a norm's weights of 1 are.
_TELLING = 4


@dataclass(frozen=True)
class Printing:
    places: int
    fixed: bool = False
    """Whether the places are decimals, as with %f, and not significant digits."""

    def __str__(self) -> str:
        unit = "decimal" if self.fixed else "significant digit"
        return f"{self.places} {unit}{'s' * (self.places > 1)}"

    def fits(self, values: list[float]) -> bool:
        form = f".{self.places}{'f' if self.fixed else 'g'}"
        return all(float(format(value, form)) == value for value in values)

    def error(self, values: Tensor) -> Tensor:
        """The most that printing moves each value."""
        if self.fixed:
            return torch.full_like(values, 0.5 * 10.0**-self.places)
        return 5 * 10 ** (values.abs().log10().floor() - self.places)


# Digits first, so that they win a tie.
_PRINTINGS = [*map(Printing, range(1, 10)), *(Printing(n, fixed=True) for n in range(1, 9))]


def usual_error(tensor: Tensor) -> float:
    """Relative, for a file that has enough digits. %g gives the least allowed."""
    values = _sample(tensor)
    fitting = (n for n in (_ENOUGH_DIGITS, 7) if Printing(n).fits(values))
    return next((5 * 10.0**-digits for digits in fitting), 2.0**-23)


def too_few_digits(dump: Dump) -> dict[str, Printing]:
    """For each weight and result that seems to have been printed with too few."""
    samples = {name: _sample(t) for name, t in (dump.weights | dump.results).items()}
    telling = {name: values for name, values in samples.items() if len(set(values)) >= _TELLING}
    found = dict(_coarsest(telling, _PRINTINGS))
    others = {name: values for name, values in samples.items() if name not in telling}
    found.update(_coarsest(others, list(dict.fromkeys(found.values()))))
    # A loss is one number, and often has a format of its own.
    if "loss" not in found and samples["loss"]:
        found.update(_coarsest({"loss": samples["loss"]}, _PRINTINGS))
    return found


def _coarsest(
    samples: dict[str, list[float]], printings: list[Printing]
) -> Iterator[tuple[str, Printing]]:
    for name, values in samples.items():
        tensor = torch.tensor(values or [1.0], dtype=torch.float64)
        fitting = (printing for printing in printings if printing.fits(values))
        coarseness = {p: round(p.error(tensor).log10().mean().item(), 6) for p in fitting}
        chosen = max(coarseness, key=coarseness.__getitem__, default=None)
        if chosen and (chosen.fixed or chosen.places < _ENOUGH_DIGITS):
            yield name, chosen


def _sample(tensor: Tensor) -> list[float]:
    return tensor[tensor.isfinite() & (tensor != 0)][:_VALUES_LOOKED_AT].tolist()
