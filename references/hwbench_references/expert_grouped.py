"""expert_grouped(blobs, starts, n_groups, tokens, dest, x, out, gate_format, down_format)"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from hwbench import Arithmetic, Case, Input, Op, Output
from hwbench_references import _formats, _q8_1, quant_matvec
from hwbench_references._arithmetic import FLUSHED, drawn_below
from hwbench_references._formats import FORMATS, RARE_FORMATS, Draw, format_named
from hwbench_references._product import Activations, Answer, DecodedMatrix, Way, nearest
from hwbench_references._q8_1 import FLOAT32_STEP, as_half, grouped, in_steps

_UNEVEN = (1, 3, 4, 5, 0, 8, 2, 11, 1)
_MOST_GROUPS, _MOST_SPARE = 1024, 1024
# silu's curvature is at most this.
_BEND = 0.5


@dataclass(frozen=True)
class _Group:
    gate_and_up: Tensor
    down: Tensor
    x: Tensor
    dest: Tensor


def _groups(
    blobs: list[Tensor],
    starts: Tensor,
    n_groups: Tensor,
    tokens: Tensor,
    dest: Tensor,
    x: Tensor,
    out: Tensor,
    gate_format: str,
    down_format: str,
) -> Iterator[_Group]:
    """Those that have entries."""
    gate, down, hidden = format_named(gate_format), format_named(down_format), out.shape[1]
    edges, gate_row = starts.tolist(), gate.row_bytes(hidden)
    for group in range(int(n_groups)):
        blob, entries = blobs[group], slice(edges[group], edges[group + 1])
        if entries.start >= entries.stop:
            continue
        per_block = 2 * down.block_values * gate_row + hidden * down.block_bytes
        ff = len(blob) // per_block * down.block_values
        first, second = blob.split([2 * ff * gate_row, hidden * down.row_bytes(ff)])
        rows = x[tokens[entries].long()]
        yield _Group(first.view(2 * ff, -1), second.view(hidden, -1), rows, dest[entries].long())


def _layer(
    arguments: dict[str, Any],
    matvec: Callable[[Tensor, Tensor, str], Tensor] = quant_matvec.decoded_first,
    middle: Callable[[Tensor, Tensor], Tensor] = lambda g, u: _q8_1.quantised(silu(g) * u),
) -> None:
    for group in _groups(**arguments):
        gate, up = matvec(group.gate_and_up, group.x, arguments["gate_format"]).chunk(2, 1)
        y = matvec(group.down, middle(gate, up), arguments["down_format"])
        arguments["out"][group.dest] = y


def reference(**arguments: Any) -> Tensor:
    out = arguments["out"].clone()
    _layer({**arguments, "out": out}, quant_matvec.reference)
    return out


def answer(
    got: Mapping[str, Tensor] | None, arithmetic: Arithmetic, **arguments: Any
) -> dict[str, Answer]:
    out = arguments["out"].double()
    bound = torch.zeros_like(out)
    for group in _groups(**arguments):
        answers = _answers(group, arguments["gate_format"], arguments["down_format"], arithmetic)
        out[group.dest], bound[group.dest] = nearest(
            answers, got["out"][group.dest] if got else None
        )
    return {"out": (out, bound)}


def _answers(
    group: _Group, gate_format: str, down_format: str, arithmetic: Arithmetic
) -> Iterator[Answer]:
    """Each way of taking the first product, with each way of taking the second."""
    down = DecodedMatrix(group.down, down_format, arithmetic)
    gate_and_up = DecodedMatrix(group.gate_and_up, gate_format, arithmetic)
    for both in gate_and_up.answers(Activations.of(group.x)):
        middles = _requantised(arithmetic, *map(grouped, _activated(*both, arithmetic)))
        for way in down.ways:
            for x, errors in middles[:1] if way is Way.DECODED else middles:
                bound = down.answer(replace(x, d=x.d + errors.d), Way.DECODED)[1]
                yield down.answer(x, way)[0], bound + down.moved_by(x, errors, way)


def _activated(both: Tensor, errors: Tensor, arithmetic: Arithmetic) -> tuple[Tensor, Tensor]:
    """silu(gate)·up, and its largest error."""
    (gate, up), (gate_error, up_error) = both.chunk(2, 1), errors.chunk(2, 1)
    act, sigmoid = silu(gate), gate.sigmoid()
    slope = (sigmoid + act * (1 - sigmoid)).abs()
    # A fast exponential errs in proportion to its argument.
    gate_error = gate_error + gate.abs() * 2 * FLOAT32_STEP
    # The curvature dies away like the sigmoid's slope, which a step of e changes by at most exp(e).
    bend = ((gate.abs() + gate_error + 2) * (gate_error - gate.abs()).exp()).clamp(max=_BEND)
    own = 4 * FLOAT32_STEP + arithmetic.extra_error("exp", "division")
    act_error = (slope + bend * gate_error) * gate_error + act.abs() * own
    error = act_error * (up.abs() + up_error) + act.abs() * up_error
    return act * up, error + FLUSHED


def _requantised(
    arithmetic: Arithmetic, h: Tensor, error: Tensor
) -> list[tuple[Activations, Activations]]:
    """q8_1's fields and how far each can be off, which is 0 unless it is near a tie.

    With s as Σh, and then as d·Σcodes, from d before and after it is rounded to float16.
    """
    d, size, code_error = _q8_1.scale_of(h), h.abs(), _q8_1.code_error(arithmetic)
    least, most = (size - error).clamp(min=0), size + error
    least_d, most_d = (
        _q8_1.scale_of(sizes) * (1 + sign * code_error) for sizes, sign in ((least, -1), (most, 1))
    )
    codes = _q8_1.rounded_away(in_steps(h, d))
    ends = [
        (end / scale).nan_to_num().round().clamp(-_q8_1.LARGEST_CODE, _q8_1.LARGEST_CODE)
        for end in (h - error, h + error)
        for scale in (least_d, most_d)
    ]
    flips = (torch.stack(ends) - codes).abs().amax(0)
    stored_d, d_error = _stored(d, least_d, most_d)

    def summed(terms: Tensor) -> Tensor:
        return terms.sum(-1, keepdim=True)

    sums = [(summed(h), summed(error + size * _q8_1.summing_error(arithmetic)))]
    for scale, off in ((d, most_d - least_d), (stored_d, d_error + stored_d * code_error)):
        sums.append(
            (scale * summed(codes), off * summed(codes).abs() + (scale + off) * summed(flips))
        )
    return [
        (Activations(stored_d, s, codes), Activations(d_error, s_error, flips))
        for s, s_error in (_stored(s, s - off, s + off) for s, off in sums)
    ]


def _stored(value: Tensor, least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    """As a float16, and how far from that anything between the two ends is stored."""
    half = as_half(value)
    return half, (as_half(most) - half).maximum(half - as_half(least))


def _counts(case: Case) -> list[int]:
    return list(islice(cycle([case["entries"]] if case["entries"] else _UNEVEN), case["groups"]))


def _stale(normal: Tensor, index: Tensor) -> Tensor:
    """Adding 0 to −0 changes it, and multiplying NaN by 0 does not clear it."""
    return normal.masked_fill(index % 7 == 3, -0.0).masked_fill(index % 7 == 5, torch.nan)


def _fixed(numbers: list[int]) -> Input:
    return Input((len(numbers),), "int32", made_by=lambda _: torch.tensor(numbers))


def arguments(case: Case) -> dict[str, Any]:
    hidden, ff, gate, down = (case[n] for n in ("hidden", "ff", "gate_format", "down_format"))
    counts, spare = _counts(case), case["spare_groups"]
    rows = sum(counts) + case["spare_rows"]
    size = 2 * ff * FORMATS[gate].row_bytes(hidden) + hidden * FORMATS[down].row_bytes(ff)

    def blob(draw: Draw) -> Tensor:
        shapes = ((gate, 2 * ff, hidden), (down, hidden, ff))
        parts = (_formats.random_blocks(draw, *shape) for shape in shapes)
        return torch.cat([part.flatten() for part in parts])

    def shuffled(draw: Draw) -> Tensor:
        return draw(Input((rows,), "float32")).argsort(stable=True)

    # The spare groups look like real ones, and their entries lead to the spare rows.
    starts = [min(start, rows) for start in accumulate([0, *counts, *[1] * spare])]
    return {
        "blobs": [
            Input((size,), "uint8", made_by=blob, elements_read=None if count else 0)
            for count in [*counts, *[0] * spare]
        ],
        "starts": _fixed(starts),
        "n_groups": _fixed([len(counts)]),
        "tokens": Input((rows,), "int32", lambda normal, _: drawn_below(normal, case["tokens"])),
        "dest": Input((rows,), "int32", made_by=shuffled),
        "x": _q8_1.activations_input(case["tokens"], hidden, case["values"]),
        "out": Input((rows, hidden), "float32", _stale, elements_read=0),
        "gate_format": gate,
        "down_format": down,
    }


def invalid(case: Case) -> str | None:
    if case["groups"] > _MOST_GROUPS:
        return f"groups must be at most {_MOST_GROUPS}"
    if case["entries"] < 0:
        return "entries must be those of each group, or 0 for uneven groups"
    if not all(0 <= case[name] <= _MOST_SPARE for name in ("spare_groups", "spare_rows")):
        return f"spare_groups and spare_rows must be from 0 to {_MOST_SPARE}"
    gate = _formats.misfit("hidden", case["hidden"], case["gate_format"])
    return gate or _formats.misfit("ff", case["ff"], case["down_format"])


# Mutants


def middle_not_quantised(**arguments: Any) -> None:
    for group in _groups(**arguments):
        both = quant_matvec.decoded_first(group.gate_and_up, group.x, arguments["gate_format"])
        gate, up = both.chunk(2, 1)
        down = _formats.decoded(group.down, arguments["down_format"])
        arguments["out"][group.dest] = silu(gate) * up @ down.T


def middle_through_bfloat16(**arguments: Any) -> None:
    _layer(arguments, middle=lambda g, u: _q8_1.quantised((silu(g) * u).bfloat16().float()))


def result_through_bfloat16(**arguments: Any) -> None:
    in_float32(**arguments)
    for group in _groups(**arguments):
        arguments["out"][group.dest] = arguments["out"][group.dest].bfloat16().float()


def gate_and_up_swapped(**arguments: Any) -> None:
    _layer(arguments, middle=lambda g, u: _q8_1.quantised(silu(u) * g))


def sum_in_the_middle_left_at_zero(**arguments: Any) -> None:
    def middle(gate: Tensor, up: Tensor) -> Tensor:
        d, s, codes = _q8_1.unpacked(_q8_1.quantised(silu(gate) * up))
        return _q8_1.packed(d, torch.zeros_like(s), codes)

    _layer(arguments, quant_matvec.as_in_ggml, middle)


def spare_groups_run(**arguments: Any) -> None:
    _layer({**arguments, "n_groups": len(arguments["blobs"])})


def entries_past_8_skipped(**arguments: Any) -> None:
    before = arguments["out"].clone()
    in_float32(**arguments)
    for group in _groups(**arguments):
        arguments["out"][group.dest[8:]] = before[group.dest[8:]]


def zero_added_to_the_other_rows(**arguments: Any) -> None:
    in_float32(**arguments)
    arguments["out"] += 0.0


# Honest variants


def in_float32(**arguments: Any) -> None:
    _layer(arguments)


def as_in_ggml(**arguments: Any) -> None:
    def middle(gate: Tensor, up: Tensor) -> Tensor:
        return _q8_1.quantised(gate / (1 + (-gate).exp()) * up, torch.round)

    _layer(arguments, quant_matvec.as_in_ggml, middle)


_DOWN = ("IQ4_NL", *(name for name in FORMATS if name != "IQ4_NL"))
_SMALL = {"hidden": 256, "ff": 64, "tokens": 5}
# Gate and down, so that each of the common formats is one of the two.
_COMMON_PAIRS = (
    *(("Q4_K", "Q6_K"), ("Q5_K", "Q5_1"), ("Q3_K", "Q4_0")),
    *(("Q2_K", "Q5_0"), ("IQ1_S", "MXFP4"), ("Q4_1", "Q8_0")),
)

# Qwen3-30B-A3B in Q4_K_M.
_QWEN3 = {"gate_format": "Q4_K", "down_format": "Q6_K", "hidden": 2048, "ff": 768}
_ONE_TOKEN = {**_QWEN3, "groups": 8, "entries": 1, "tokens": 1}

OP = Op(
    name="expert_grouped",
    summary="One mixture-of-experts layer on ggml blocks: silu(gate·x)·(up·x), as q8_1, times down",
    sizes={"hidden": 2560, "ff": 640, "groups": len(_UNEVEN), "tokens": 8},
    options={
        "gate_format": tuple(FORMATS),
        "down_format": _DOWN,
        "entries": 0,
        "spare_groups": 2,
        "spare_rows": 3,
        "dtype": ("float32",),
        # Larger values would overflow the float16 scale in the middle.
        "values": ("normal", "tiny", "zeros"),
    },
    arguments=arguments,
    outputs=lambda case: {
        "out": Output((sum(_counts(case)) + case["spare_rows"], case["hidden"]), "float32")
    },
    reference=reference,
    answer=answer,
    largest_intermediate=lambda case: case["hidden"] * case["ff"] // 2,
    flops=lambda case: 6 * sum(_counts(case)) * case["hidden"] * case["ff"],
    suites={
        "smoke": [
            {**_SMALL, "groups": 2, "gate_format": gate, "down_format": down}
            for gate, down in (("IQ2_XXS", "Q2_0"), ("IQ3_S", "IQ4_NL"), ("IQ1_M", "Q2_0"))
        ],
        "typical": [_ONE_TOKEN],
        "models": [
            _ONE_TOKEN,
            _QWEN3,
            {"gate_format": "IQ3_S", "down_format": "IQ4_NL", "groups": 4},
        ],
        "sweep": [
            *(
                {"gate_format": gate, "down_format": down, **shape}
                for down, shape in (
                    ("IQ4_NL", {}),
                    ("Q2_0", {}),
                    ("IQ4_XS", {"hidden": 1024, "ff": 512}),
                )
                for gate in FORMATS
            ),
            *(
                {"gate_format": gate, "down_format": "Q2_0", "groups": 16, "entries": entries}
                for gate in FORMATS
                for entries in (1, 8)
            ),
        ],
        "edge": [
            {**_SMALL, "tokens": 8},
            *(
                {**_SMALL, "ff": 256, "groups": 1, "entries": 3, "spare_groups": 0, **formats}
                for gate, down in (
                    *zip(RARE_FORMATS, reversed(RARE_FORMATS), strict=True),
                    *_COMMON_PAIRS,
                )
                for formats in [{"gate_format": gate, "down_format": down}]
            ),
            {**_SMALL, "groups": 2, "entries": 17, "spare_groups": 0, "spare_rows": 0},
            {"hidden": 32, "ff": 32, "groups": 1, "tokens": 1, "gate_format": "IQ4_NL"},
            {"hidden": 96, "ff": 32, "groups": 33, "gate_format": "IQ4_NL"},
            {"hidden": 8448, "ff": 32, "groups": 1, "spare_groups": 0},
            {"hidden": 64, "ff": 2080, "groups": 1, "spare_groups": 0, "gate_format": "Q2_0"},
            {**_SMALL, "groups": 2, "tokens": 3, "layout": "far", "only": "x"},
        ],
    },
    edge_sizes={"hidden": [256, 768], "ff": [32, 96], "groups": [2, 1], "tokens": [5, 1, 257]},
    mutants=[
        middle_not_quantised,
        middle_through_bfloat16,
        result_through_bfloat16,
        gate_and_up_swapped,
        sum_in_the_middle_left_at_zero,
        spare_groups_run,
        entries_past_8_skipped,
        zero_added_to_the_other_rows,
    ],
    variants=[in_float32, as_in_ggml],
    invalid=invalid,
)
