"""Which tokens `sample` may draw, and what it means when a kernel draws another."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hwbench import Arithmetic

_FLOAT32_STEP = 2.0**-23
# However small the temperature, rounding excuses no more than this share of the mass.
_MOST_ROUNDING = 2.0**-8


def ranked(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Likeliest first: the logits, their tokens, and their log-probabilities less the largest."""
    values, order = logits.sort(dim=-1, descending=True, stable=True)
    return values, order, (values - values[:, :1]) / temperature


def first(weights: Tensor, top_k: int) -> Tensor:
    """Probabilities, once all but the first `top_k` are dropped."""
    if 0 < top_k < weights.shape[1]:
        weights = weights * (torch.arange(weights.shape[1], device=weights.device) < top_k)
    return weights / weights.sum(-1, keepdim=True)


def reaching(shares: Tensor, top_p: float | Tensor) -> Tensor:
    """The length of the shortest prefix whose mass reaches `top_p`, as a column."""
    return (shares.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True) + 1


class KeptSet:
    """Tensors are in order of rank. Those with one number for a row are columns."""

    def __init__(
        self, logits: Tensor, temperature: float, top_k: int, top_p: float, arithmetic: Arithmetic
    ) -> None:
        self.values, self.order, self.scores = ranked(logits.double(), temperature)
        self.top_p, vocab = top_p, logits.shape[1]
        self.ranks = torch.arange(vocab, device=logits.device)
        finite = (self.values > -torch.inf).sum(-1, keepdim=True)
        self.candidates = finite.clamp(1, min(top_k or vocab, vocab))
        shares = first(self.scores.exp(), top_k)
        magnitude = self.values[:, :1].abs()
        # A float32 kernel errs in each logit / temperature, in each exponential, and in their sum.
        steps = 16 + math.sqrt(vocab) + 4 * magnitude / temperature
        rounding = (steps * _FLOAT32_STEP).clamp(max=_MOST_ROUNDING)
        each = arithmetic.extra_error("exp", "division")
        rounding += 2 * each + arithmetic.truncation(min(top_k or vocab, vocab))
        self.least, self.size, self.most = (
            self._size(shares, top_p + side * rounding) for side in (-1, 0, 1)
        )
        kept = shares * (self.ranks < self.size)
        mass = kept.sum(-1, keepdim=True)
        self.probabilities = kept / mass

        # Logits this close may get one float32 probability, and then the index orders them.
        edge = self.values.gather(1, self.most - 1)
        close = 4 * _FLOAT32_STEP * (temperature + torch.maximum(magnitude, edge.abs()))
        close += 2 * each * temperature
        gap = (self.values - edge).abs()
        blurred = (gap <= close) & ((gap > 0) & (gap <= close)).any(-1, keepdim=True)
        self.allowed = (self.ranks < self.most) | blurred
        doubtful = ((self.ranks >= self.least) & self.allowed) | blurred
        doubtful &= self.least < finite
        moved = (self.scores.exp() * doubtful).sum(-1, keepdim=True) * self.probabilities[:, :1]
        self.doubt = (moved + rounding).clamp(max=1)
        """The most probability that a right kernel may give to other tokens than we do."""

    def _size(self, shares: Tensor, top_p: float | Tensor) -> Tensor:
        if self.top_p == 1:
            return self.candidates
        return torch.minimum(reaching(shares, top_p), self.candidates)

    def unrenormalised_size(self) -> Tensor:
        """Had top_p been held against the mass of the whole vocabulary."""
        return self._size(first(self.scores.exp(), 0), self.top_p)


@dataclass
class Strays:
    """Rows whose token is outside the kept set, and how many of them each mistake would explain."""

    count: int = 0
    example: str = ""
    masked: int = 0
    next_in_line: int = 0
    tied: int = 0
    unrenormalised: int = 0

    def add(self, kept: KeptSet, rank: Tensor, stray: Tensor, first_row: int) -> None:
        if not stray.any():
            return
        row = int(stray.byte().argmax())
        self.example = self.example or (
            f"tokens[{first_row + row}] is {int(kept.order[row, rank[row]])}, number "
            f"{int(rank[row]) + 1} by probability where {int(kept.size[row])} are kept"
        )
        value = kept.values.gather(1, rank)
        self.count += int(stray.sum())
        self.masked += int((stray & (value == -torch.inf)).sum())
        self.next_in_line += int((stray & (rank == kept.most)).sum())
        self.tied += int((stray & (value == kept.values.gather(1, kept.most - 1))).sum())
        self.unrenormalised += int((stray & (rank < kept.unrenormalised_size())).sum())

    def finding(self, rows: int) -> str:
        mistakes = {
            "its logit is -inf": self.masked,
            "it is the next in line, as if the kept set were one token too large": (
                0 if self.masked else self.next_in_line
            ),
            "it ties with the last kept token, and the lower index should win": self.tied,
            "it would be kept if top_p were applied before top_k's renormalisation": (
                self.unrenormalised
            ),
        }
        fitting = " and ".join(
            mistake for mistake, count in mistakes.items() if count == self.count
        )
        found = f"{self.example}; {self.count} of {rows} tokens are outside the kept set"
        return f"{found}: each time {fitting}" if fitting else found
