"""The choices of `special`: degenerate and extreme values, which hwbench puts into any input."""

from typing import Literal

Domain = Literal["real", "moderate", "holed", "logits", "indices", "fixed"]

_MODERATE = ("zeros", "holes", "spread")
_REAL = (*_MODERATE, "huge", "small")
SPECIALS_OF: dict[Domain, tuple[str, ...]] = {
    "real": _REAL,
    "moderate": _MODERATE,
    "holed": ("holes",),
    "logits": (*_REAL, "masked_rows"),
    "indices": ("lowest", "highest"),
    "fixed": (),
}
SPECIALS = ("none", *SPECIALS_OF["logits"], *SPECIALS_OF["indices"])
MAGNITUDES = ("spread", "huge", "small")
"""An op is as well defined on these as on usual values, even if its reference overflows."""
