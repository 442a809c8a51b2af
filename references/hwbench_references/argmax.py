"""argmax(logits) -> tokens"""

from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Input, Op, Output
from hwbench_references._arithmetic import cut_mantissa, drawn_below, padded
from hwbench_references._models import QWEN3_8B


def reference(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


def arguments(case: Case) -> dict[str, Any]:
    vocab, step = case["vocab"], torch.finfo(getattr(torch, case["dtype"])).eps

    def masked(normal: Tensor, index: Tensor) -> Tensor:
        # Rows take turns to show their last quarter, their first token, their last, and nothing.
        turn, column = index // vocab % 4, index % vocab
        shown = [column >= vocab * 3 // 4, column == 0, column == vocab - 1, column < 0]
        return normal.where(torch.stack(shown).gather(0, turn[None])[0], -torch.inf)

    own = {
        "masked": masked,
        "low": lambda normal, _: normal * 30 - 30000,
        # The largest differ only in their last bits.
        "close": lambda normal, _: 1.5 + (normal * 4).round() * step,
        # The largest are 0 and -0, which tie.
        "zeros": lambda normal, _: normal.round().clamp(max=0.0) * (drawn_below(normal, 3) > 0),
    }
    values = own.get(case["values"], case["values"])
    return {"logits": Input((case["rows"], vocab), case["dtype"], values, domain="real")}


def _by_tiles(logits: Tensor, later_wins: bool, start: float = -torch.inf) -> Tensor:
    best = logits.new_full((len(logits),), start)
    tokens = torch.zeros_like(best, dtype=torch.int64)
    for first in range(0, logits.shape[1], 1024):
        highest, at = logits[:, first : first + 1024].max(-1)
        wins = highest >= best if later_wins else highest > best
        best, tokens = highest.where(wins, best), (first + at).where(wins, tokens)
    return tokens


# Mutants


def highest_index_wins_a_tie(logits: Tensor) -> Tensor:
    return logits.shape[1] - 1 - logits.flip(-1).argmax(-1)


def later_tile_wins_a_tie(logits: Tensor) -> Tensor:
    return _by_tiles(logits, later_wins=True)


def running_maximum_starts_at_minus_10000(logits: Tensor) -> Tensor:
    return _by_tiles(logits, later_wins=False, start=-1e4)


def padding_holds_zero(logits: Tensor) -> Tensor:
    return padded(logits, 32).argmax(-1)


def last_partial_tile_left_out(logits: Tensor) -> Tensor:
    return logits[:, : max(logits.shape[1] // 1024 * 1024, 1024)].argmax(-1)


def index_kept_in_16_bits(logits: Tensor) -> Tensor:
    return logits.argmax(-1) & 0xFFFF


def minus_zero_below_zero(logits: Tensor) -> Tensor:
    bits = logits.float().contiguous().view(torch.int32)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).argmax(-1)


def last_byte_of_the_logit_dropped(logits: Tensor) -> Tensor:
    """As when the index is packed into the same word."""
    return cut_mantissa(logits.float(), 15).argmax(-1)


# Honest variants


def tile_after_tile(logits: Tensor) -> Tensor:
    return _by_tiles(logits, later_wins=False)


def maximum_then_first_match(logits: Tensor) -> Tensor:
    return (logits == logits.amax(-1, keepdim=True)).byte().argmax(-1)


OP = Op(
    name="argmax",
    summary="Where each row of logits [rows, vocab] is largest; the lowest index wins a tie",
    sizes={"rows": 8, "vocab": 32000},
    options={
        "dtype": ("float32", "float16", "bfloat16"),
        # Not NaN, which has no place in the order.
        "values": ("normal", "constant", "tied", "masked", "low", "zeros", "close"),
    },
    arguments=arguments,
    outputs=lambda case: {"tokens": Output((case["rows"],), "int64")},
    reference=reference,
    answer=lambda logits: {"tokens": (reference(logits), 0.0)},
    independent_axes=[{"logits": 0, "tokens": 0}],
    flops=lambda case: case["rows"] * case["vocab"],
    suites={
        "smoke": [
            {"rows": 2, "vocab": 20011},
            {"rows": 3, "vocab": 9001, "dtype": "bfloat16", "values": "tied"},
            {"rows": 67, "vocab": 251, "dtype": "float16", "values": "low"},
        ],
        "models": [{"rows": rows, "vocab": QWEN3_8B.vocab} for rows in (1, 64)],
        "edge": [
            {"rows": 1, "vocab": 262144, "dtype": "bfloat16", "values": "masked"},
            {"rows": 3, "vocab": 65537, "values": "masked"},
            {"rows": 4099, "vocab": 3},
        ],
    },
    edge_sizes={"rows": [5, 1, 33, 129], "vocab": [251, 1, 2, 33, 1023, 1025, 4097, 8193]},
    mutants=[
        highest_index_wins_a_tie,
        later_tile_wins_a_tie,
        running_maximum_starts_at_minus_10000,
        padding_holds_zero,
        last_partial_tile_left_out,
        index_kept_in_16_bits,
        minus_zero_below_zero,
        last_byte_of_the_logit_dropped,
    ],
    variants=[tile_after_tile, maximum_then_first_match],
)
