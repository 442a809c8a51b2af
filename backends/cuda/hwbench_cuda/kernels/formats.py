"""The tables and constants that the decoders work from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from math import gcd

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hwbench_portable.quant_formats import FORMATS, IQ1_DELTA, Q8_1, codebook, sign_patterns

UNIT_VALUES = 256
# One for each bank. Fewer than 16 of a codebook would cost more to make than they spare.
SIGN_COPIES, _CODEBOOK_COPIES = 32, (32, 16)
_Numbers = NDArray[np.int64]
_NIBBLES = 16 ** np.arange(8)
# A pick with this bit set takes from the second four levels.
_SECOND_LEVELS = 4


def _nothing() -> _Numbers:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class LookupTables:
    levels: _Numbers = field(default_factory=_nothing)
    """Up to 16 signed bytes, which become constants of the kernel."""
    codebook: _Numbers = field(default_factory=_nothing)
    signs: _Numbers = field(default_factory=_nothing)
    """Each table has one 32-bit word an entry."""


def _sign_bits(stored: int) -> _Numbers:
    """[patterns, 8], from seven stored bits or all eight."""
    patterns = sign_patterns().numpy() if stored == 7 else np.arange(256)
    return patterns.astype(np.int64)[:, None] >> np.arange(8) & 1


def _picks(entries: _Numbers) -> tuple[_Numbers, _Numbers]:
    """The four levels or fewer that the entries hold, and each entry as nibbles that pick them."""
    levels = np.unique(entries)
    return np.resize(levels, _SECOND_LEVELS), np.searchsorted(levels, entries) @ _NIBBLES


def _signed_picks(entries: _Numbers, stored: int) -> LookupTables:
    levels, picks = _picks(entries)
    return LookupTables(
        np.r_[levels, -levels], picks, _SECOND_LEVELS * _sign_bits(stored) @ _NIBBLES
    )


def _offset_picks(entries: _Numbers, sign_in_index: bool) -> LookupTables:
    # In units of the offset, every value is a whole number.
    levels, picks = _picks(entries * round(1 / IQ1_DELTA))
    lowered = picks + _SECOND_LEVELS * _NIBBLES.sum()
    return LookupTables(
        np.r_[levels + 1, levels - 1], np.r_[picks, lowered] if sign_in_index else picks
    )


def _bytes(entries: _Numbers) -> _Numbers:
    return entries @ 256 ** np.arange(4)


def _bytes_and_sign_picks(entries: _Numbers) -> LookupTables:
    picks = np.arange(8) % 4 + _SECOND_LEVELS * _sign_bits(7)
    return LookupTables(codebook=_bytes(entries), signs=picks @ _NIBBLES)


def _levels(entries: _Numbers) -> LookupTables:
    return LookupTables(entries.flatten())


_FROM_CODEBOOK: dict[str, Callable[[_Numbers], LookupTables]] = {
    "IQ2_XXS": lambda entries: _signed_picks(entries, stored=7),
    "IQ2_XS": lambda entries: _signed_picks(entries, stored=7),
    "IQ2_S": lambda entries: _signed_picks(entries, stored=8),
    "IQ3_XXS": _bytes_and_sign_picks,
    "IQ3_S": lambda entries: LookupTables(codebook=_bytes(entries)),
    "IQ4_NL": _levels,
    "IQ4_XS": _levels,
    "IQ1_M": lambda entries: _offset_picks(entries, sign_in_index=True),
    "IQ1_S": lambda entries: _offset_picks(entries, sign_in_index=False),
    "MXFP4": _levels,
}


@cache
def decoding(name: str) -> LookupTables:
    if name not in _FROM_CODEBOOK:
        return LookupTables()
    return _FROM_CODEBOOK[name](codebook(name).numpy().astype(np.int64))


@cache
def tables(name: str, device: str) -> Tensor:
    """The codebook and then the signs, once each."""
    words = np.r_[decoding(name).codebook, decoding(name).signs]
    return torch.from_numpy(words.astype(np.uint32).view(np.int32)).to(device)


def unit_bytes(name: str) -> int:
    return FORMATS[name].row_bytes(UNIT_VALUES)


def unit_alignment(name: str, *starts: int) -> int:
    """What every unit starts on, up to 16, given the addresses and strides of rows."""
    return gcd(unit_bytes(name), *starts, 16)


def table_bytes(name: str, codebook_copies: int) -> int:
    """In shared memory."""
    own = decoding(name)
    return 4 * (len(own.codebook) * codebook_copies + len(own.signs) * SIGN_COPIES)


def codebook_copies(name: str, spare_bytes: int) -> int:
    """The most that fit, in a block that has this much to spare with one."""
    one = 4 * len(decoding(name).codebook)
    return next((n for n in _CODEBOOK_COPIES if 0 < one * (n - 1) <= spare_bytes), 1)


def macros(name: str, codebook_copies: int = 1, sign_copies: int = 1) -> dict[str, int | str]:
    own = decoding(name)
    levels = _bytes(np.pad(own.levels % 256, (0, 16 - len(own.levels))).reshape(4, 4))
    return {
        "FORMAT": name,
        "PACKED": int(FORMATS[name].packed),
        "UNIT_BYTES": unit_bytes(name),
        **{f"LEVELS_{at}": f"{word:#x}u" for at, word in enumerate(levels)},
        "BLOCK_PARTS": FORMATS[name].block_values // Q8_1.block_values,
        "CODEBOOK_ENTRIES": len(own.codebook),
        "CODEBOOK_COPIES": codebook_copies,
        "SIGN_ENTRIES": len(own.signs),
        "SIGN_COPIES": sign_copies,
    }


def block_alignment(name: str) -> int:
    """What the address of a block must be a multiple of."""
    return 2 - FORMATS[name].block_bytes % 2


def on_multiples(blocks: Tensor, alignment: int) -> Tensor:
    """The same bytes, copied if a row is scattered or does not start on a multiple."""
    starts = (blocks.data_ptr(), *blocks.stride()[:-1])
    fits = blocks.stride(-1) == 1 and not any(start % alignment for start in starts)
    return blocks if fits else blocks.clone(memory_format=torch.contiguous_format)
