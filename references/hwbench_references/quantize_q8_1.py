"""quantize_q8_1(x) -> blocks"""

from typing import Any

import torch
from torch import Tensor

from hwbench import Arithmetic, Case, Input, Op, Output
from hwbench_references import _q8_1
from hwbench_references._arithmetic import drawn_below, running_sum
from hwbench_references._q8_1 import as_half, grouped, in_steps, packed, scale_of


def reference(x: Tensor) -> Tensor:
    return _q8_1.quantised(x)


def answer(
    x: Tensor, blocks: Tensor | None, arithmetic: Arithmetic
) -> dict[str, tuple[Tensor, float]]:
    """Each field is the kernel's own where that is right, and else the reference's."""
    x, code_error = x.double(), _q8_1.code_error(arithmetic)
    usual = _q8_1.unpacked(reference(x))
    got_d, got_s, got_codes = usual if blocks is None else _q8_1.unpacked(blocks)
    groups = grouped(x)
    d = scale_of(groups)
    steps = in_steps(groups, d)
    margin = steps.abs() * code_error
    near = ((got_codes - steps).abs() <= 0.5 + margin) & (got_codes.abs() <= _q8_1.LARGEST_CODE)
    codes = got_codes.where(near, usual[2])
    stored_d = got_d.where(_rounds_from(got_d, d, d * code_error), usual[0])

    summing = groups.abs().sum(-1, keepdim=True) * _q8_1.summing_error(arithmetic)
    right_s = _rounds_from(got_s, groups.sum(-1, keepdim=True), summing)
    for scale in (d, stored_d.double()):
        s = scale * codes.sum(-1, keepdim=True)
        right_s |= _rounds_from(got_s, s, s.abs() * code_error)
    return {"blocks": (packed(stored_d, got_s.where(right_s, usual[1]), codes), 0.0)}


def _rounds_from(half: Tensor, exact: Tensor, error: Tensor) -> Tensor:
    return (as_half(exact - error) <= half) & (half <= as_half(exact + error))


def _halfway(normal: Tensor, index: Tensor) -> Tensor:
    """d is a sixteenth, and all but the largest value of a block lie between two codes."""
    steps = drawn_below(normal, 254).double() - 126.5
    return steps.masked_fill(index % 32 == index // 32 % 32, 127) / 16


def arguments(case: Case) -> dict[str, Any]:
    own = {"zeros": _q8_1.with_zero_blocks, "halfway": _halfway}
    values = own.get(case["values"], case["values"])
    return {"x": Input((case["rows"], case["k"]), "float32", values)}


def _parts(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    groups = grouped(x)
    return groups, scale_of(groups), groups.sum(-1, keepdim=True)


# Mutants


def codes_truncated(x: Tensor) -> Tensor:
    return _q8_1.quantised(x, torch.trunc)


def codes_from_the_rounded_scale(x: Tensor) -> Tensor:
    groups, d, s = _parts(x)
    return packed(d, s, in_steps(groups, as_half(d)).round().clamp(-127, 127))


def maximum_without_abs(x: Tensor) -> Tensor:
    groups, _, s = _parts(x)
    d = groups.amax(-1, keepdim=True).abs() / 127
    return packed(d, s, in_steps(groups, d).round().clamp(-127, 127))


def sum_of_float16_values(x: Tensor) -> Tensor:
    groups, d, _ = _parts(x)
    return packed(d, as_half(groups).sum(-1, keepdim=True), in_steps(groups, d).round())


def zero_block_divided_by_zero(x: Tensor) -> Tensor:
    groups, d, s = _parts(x)
    return packed(d, s, (groups / d).round().nan_to_num(-128))


def row_stride_ignored(x: Tensor) -> Tensor:
    return _q8_1.quantised(x.as_strided(x.shape, (x.shape[1], 1)))


# Honest variants


def ties_away_from_zero(x: Tensor) -> Tensor:
    groups, d, _ = _parts(x)
    return packed(d, running_sum(groups), _q8_1.rounded_away(in_steps(groups, d)))


def ties_to_even_and_sum_of_codes(x: Tensor) -> Tensor:
    groups, d, _ = _parts(x)
    codes = (groups * in_steps(torch.ones_like(d), d)).round()
    return packed(d, d * codes.sum(-1, keepdim=True), codes)


OP = Op(
    name="quantize_q8_1",
    summary="float32 [rows, k] as q8_1 blocks: float16 d and s, then 32 int8 codes",
    sizes={"rows": 8, "k": 2560},
    options={
        "dtype": ("float32",),
        # Not NaN, for which the format has no code.
        "values": ("normal", "large", "tiny", "offset", "constant", "tied", "zeros", "halfway"),
    },
    arguments=arguments,
    outputs=lambda case: {"blocks": Output((case["rows"], _q8_1.row_bytes(case["k"])), "uint8")},
    reference=reference,
    answer=answer,
    independent_axes=[{"x": 0, "blocks": 0}],
    flops=lambda case: 3 * case["rows"] * case["k"],
    suites={
        "smoke": [{}, {"rows": 3, "k": 96, "values": "halfway"}, {"k": 160, "values": "zeros"}],
        "typical": [{"rows": 2048, "k": 8192}],
        "models": [{"rows": rows, "k": k} for rows in (1, 8, 2048) for k in (2560, 8192)],
        "edge": [{"rows": 1, "k": 32}],
    },
    edge_sizes={"rows": [5, 1, 33, 1025], "k": [96, 32, 288, 1056, 8224]},
    long_shapes={"rows": {"rows": 65537}},
    mutants=[
        codes_truncated,
        codes_from_the_rounded_scale,
        maximum_without_abs,
        sum_of_float16_values,
        zero_block_divided_by_zero,
        row_stride_ignored,
    ],
    variants=[ties_away_from_zero, ties_to_even_and_sum_of_codes],
    invalid=lambda case: (
        "k must be a multiple of 32, the block of q8_1" if case["k"] % 32 else None
    ),
)
