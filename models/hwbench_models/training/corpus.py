"""What `hwbench train` learns: the characters of a text file, or seeded tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hwbench import UsageError
from hwbench_models.config import Config
from hwbench_models.parity.text import opened

MOST_CHARACTERS = 10_000_000
# Seeded tokens fill this many sequences: few enough to be learnt by heart.
_SEEDED_SEQUENCES = 8


@dataclass(frozen=True)
class Corpus:
    tokens: Tensor
    alphabet: str = ""
    """The character of each token, for a text."""

    def batches(self, config: Config, steps: int, seed: int, device: str) -> Iterator[Tensor]:
        """Windows [batch, seq + 1] from seeded places. All is uploaded before the first."""
        generator = torch.Generator().manual_seed(seed % 2**64)
        windows = self.tokens.to(device).unfold(0, config.seq + 1, 1)
        starts = torch.randint(len(windows), (steps, config.batch), generator=generator).to(device)
        return (windows[row] for row in starts)

    def spelt(self, tokens: list[int]) -> str:
        if self.alphabet:
            return "".join(self.alphabet[token] for token in tokens)
        return " ".join(map(str, tokens))


def seeded(config: Config, seed: int) -> Corpus:
    generator = torch.Generator().manual_seed((seed + 1) % 2**64)
    length = _SEEDED_SEQUENCES * config.seq + 1
    return Corpus(torch.randint(config.vocab, (length,), generator=generator))


def read_text(path: Path, seq: int) -> Corpus:
    with opened(path) as file:
        text = file.read(MOST_CHARACTERS + 1)
        if len(text) > MOST_CHARACTERS:
            raise UsageError(f"it is too large: the limit is {MOST_CHARACTERS:,} characters")
        if "\0" in text:
            raise UsageError("it is not UTF-8 text")
        if len(text) <= seq:
            what = f"it has only {len(text)} characters" if text else "it is empty"
            raise UsageError(f"{what}, and a sequence with its target needs {seq + 1}")
        alphabet = "".join(sorted(set(text)))
        if len(alphabet) == 1:
            raise UsageError("it is one character repeated, so there is nothing to learn")
    known, codes = (np.frombuffer(each.encode("utf-32-le"), "<u4") for each in (alphabet, text))
    return Corpus(torch.from_numpy(known.searchsorted(codes)), alphabet)
