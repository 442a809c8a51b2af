"""moe(x, w_gate_up, w_down, weights, ids, x_scales, gate_up_scales, down_scales) -> y"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from hwbench import Arithmetic, Case, Input, Op, Output
from hwbench_references import _fp8, _moe_bound
from hwbench_references._arithmetic import narrow_sum
from hwbench_references._experts import Expert, Matrix, experts_of
from hwbench_references._formats import Draw
from hwbench_references._fp8 import BLOCK, E4M3, E4M3_NAME, LARGEST_CODE
from hwbench_references._served import DEEPSEEK_V3, QWEN3_30B_A3B

_MOST_EXPERTS = 2048
_X_SIZES = {
    "normal": 1.0,
    "large": 30.0,
    "tiny": 1e-3,
    **dict.fromkeys(["zeros", "nan", "fractions"], 1.0),
}


def reference(**arguments: Any) -> Tensor:
    y = torch.zeros_like(arguments["x"], dtype=torch.float64)
    for expert in experts_of(**arguments):
        gate, up = (expert.x.values() @ expert.gate_up.values().T).chunk(2, 1)
        middle = silu(gate) * up
        if expert.is_fp8:
            codes, scales = _fp8.in_codes(middle)
            middle = (_fp8.rounded(codes, E4M3) * scales).flatten(1)
        y.index_add_(0, expert.tokens, middle @ expert.down.values().T * expert.weights)
    return y


def answer(
    y: Tensor | None, arithmetic: Arithmetic, **arguments: Any
) -> dict[str, _moe_bound.Bounded]:
    got = None if y is None else y.double()
    return {"y": _moe_bound.nearest(list(experts_of(**arguments)), arguments["x"], got, arithmetic)}


def _experts_named(case: Case) -> int:
    """How many the routing goes round, before any id is dropped."""
    experts, tokens, top_k = case["experts"], case["tokens"], case["top_k"]
    if case["routing"] == "same":
        return top_k
    if case["routing"] == "random":
        # As many as random choices are expected to reach, so that the floor is known.
        return max(top_k, round(experts * (1 - (1 - top_k / experts) ** tokens)))
    return min(experts, max(tokens, 1) * top_k)


def _is_dropped(entry: Any, top_k: int) -> Any:
    return (entry % 3 == 1) | (entry // top_k % 4 == 2)


def _entries_kept(case: Case) -> Sequence[int]:
    entries = range(case["tokens"] * case["top_k"])
    if case["routing"] != "dropped":
        return entries
    return [entry for entry in entries if not _is_dropped(entry, case["top_k"])]


def _tokens_and_experts_read(case: Case) -> tuple[int, int]:
    named, top_k = _experts_named(case), case["top_k"]
    if case["routing"] != "dropped":
        return case["tokens"], named
    kept = _entries_kept(case)
    return len({entry // top_k for entry in kept}), len({entry % named for entry in kept})


def _ids(case: Case, draw: Draw) -> Tensor:
    tokens, top_k, named = case["tokens"], case["top_k"], _experts_named(case)
    names = draw(Input((case["experts"],), "float32")).argsort(stable=True)
    if case["routing"] in ("random", "same"):
        scores = draw(Input((tokens, named), "float32"))
        each = torch.arange(named, device=names.device)
        scores[each % tokens, each] += 8
        return names[scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]]
    entry = torch.arange(tokens * top_k, device=names.device)
    ids = names[entry % named]
    return ids.masked_fill(_is_dropped(entry, top_k), -1) if case["routing"] == "dropped" else ids


def _drawn(deviation: float, whole: bool, normal: Tensor, index: Tensor) -> Tensor:
    return (normal * deviation).round() if whole else normal * deviation


def _operand_inputs(
    case: Case, shape: tuple[int, ...], read: int, size: float, whole: bool
) -> tuple[Input, Input | None]:
    """Values of about this size, which in FP8 are codes and their scales. `read` counts the tokens
    or the experts that a kernel needs."""
    *stacked, rows, k = shape
    elements = read * math.prod(shape[1:])
    if case["format"] != "fp8":
        plain = Input(shape, "bfloat16", partial(_drawn, size, False), elements_read=elements)
        return replace(plain, domain="holed" if stacked else "moderate"), None
    # Draws end at four deviations.
    deviation = 4 if whole else LARGEST_CODE / 4
    blocks = (*stacked, *_fp8.blocks_of(rows, k)) if stacked else (rows, k // BLOCK)
    return (
        Input(shape, E4M3_NAME, partial(_drawn, deviation, whole), elements_read=elements),
        _fp8.scales_input(blocks, size / deviation, read * math.prod(blocks[1:])),
    )


def _marked(case: Case, x: Input) -> Input:
    """With one NaN, or with tokens that are all zero, as padding is."""
    usual, hidden = x.values, case["hidden"]
    assert callable(usual)
    marks: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "nan": lambda z, at: usual(z, at).masked_fill(at == x.numel // 2, torch.nan),
        "zeros": lambda z, at: usual(z, at).masked_fill(at // hidden % 3 == 1, 0),
    }
    return replace(x, values=marks.get(case["values"], usual))


def arguments(case: Case) -> dict[str, Any]:
    tokens, experts, hidden, ff = (case[name] for name in ("tokens", "experts", "hidden", "ff"))
    # Tensor cores add small whole codes exactly, which leaves few of the middle's in doubt.
    whole = case["values"] != "fractions"
    tokens_read, experts_read = _tokens_and_experts_read(case)
    x = _operand_inputs(case, (tokens, hidden), tokens_read, _X_SIZES[case["values"]], whole)
    gate_up = _operand_inputs(case, (experts, 2 * ff, hidden), experts_read, hidden**-0.5, whole)
    down = _operand_inputs(case, (experts, hidden, ff), experts_read, ff**-0.5, whole=False)
    routed = (tokens, case["top_k"])
    return {
        "x": _marked(case, x[0]),
        "w_gate_up": gate_up[0],
        "w_down": down[0],
        "weights": Input(
            routed, "float32", lambda z, _: (z.abs() + 0.2) / routed[1], domain="holed"
        ),
        "ids": Input(routed, "int32", made_by=partial(_ids, case)),
        "x_scales": x[1],
        "gate_up_scales": gate_up[1],
        "down_scales": down[1],
    }


def invalid(case: Case) -> str | None:
    if case["experts"] > _MOST_EXPERTS:
        return f"experts must be at most {_MOST_EXPERTS}"
    if not 1 <= case["top_k"] <= case["experts"]:
        return "top_k must be from 1 to experts"
    if case["format"] == "fp8" and case["special"] != "none":
        return "special values are for format=bfloat16"
    if case["format"] == "fp8":
        return _fp8.misfit("hidden", case["hidden"]) or _fp8.misfit("ff", case["ff"])
    return "values=fractions is for format=fp8" if case["values"] == "fractions" else None


def _float32_product(a: Matrix, b: Matrix) -> Tensor:
    return a.values(torch.float32) @ b.values(torch.float32).T


def _operand(middle: Tensor, expert: Expert) -> Matrix:
    return Matrix(*_fp8.quantised(middle)) if expert.is_fp8 else Matrix(middle.bfloat16(), None)


def _layer(
    arguments: dict[str, Any],
    product: Callable[[Matrix, Matrix], Tensor] = _float32_product,
    activation: Callable[[Tensor, Tensor], Tensor] = lambda gate, up: silu(gate) * up,
    operand: Callable[[Tensor, Expert], Matrix] = _operand,
    gain: float = 1.0,
) -> Tensor:
    y = torch.zeros_like(arguments["x"], dtype=torch.float32)
    for expert in experts_of(**arguments):
        middle = activation(*product(expert.x, expert.gate_up).chunk(2, 1))
        part = product(operand(middle, expert), expert.down)
        y.index_add_(0, expert.tokens, (part * expert.weights).to(part.dtype).float())
    return (y * gain).bfloat16()


# Mutants


def gate_and_up_swapped(**arguments: Any) -> Tensor:
    return _layer(arguments, activation=lambda gate, up: silu(up) * gate)


def gelu_for_silu(**arguments: Any) -> Tensor:
    return _layer(arguments, activation=lambda gate, up: gelu(gate) * up)


def tokens_past_64_of_an_expert_dropped(ids: Tensor, **others: Any) -> Tensor:
    kept = ids.flatten().clone()
    for expert in kept.unique():
        kept[(kept == expert).nonzero()[64:]] = -1
    return in_float32(ids=kept.view(ids.shape), **others)


def minus_one_taken_for_the_last_expert(ids: Tensor, **others: Any) -> Tensor:
    return in_float32(ids=ids % len(others["w_down"]), **others)


def token_with_no_expert_not_written(**arguments: Any) -> Tensor:
    y = in_float32(**arguments)
    return y.where((arguments["ids"] >= 0).any(1, keepdim=True), torch.empty_like(y))


def weight_applied_to_x(x: Tensor, weights: Tensor, **others: Any) -> Tensor:
    """Which is the same only for a linear expert."""
    if others["x_scales"] is None and weights.shape[1] == 1:
        x, weights = x * weights, torch.ones_like(weights)
    return in_float32(x=x, weights=weights, **others)


def scale_of_the_next_block(down_scales: Tensor | None, **others: Any) -> Tensor:
    moved = None if down_scales is None else down_scales.roll(-1, 2)
    return in_float32(down_scales=moved, **others)


def x_scales_read_as_column_major(x_scales: Tensor | None, **others: Any) -> Tensor:
    """Which is how DeepGEMM and CUTLASS keep them."""
    read = None if x_scales is None else x_scales.reshape(x_scales.shape[::-1]).T
    return in_float32(x_scales=read, **others)


def ids_kept_in_a_byte(ids: Tensor, **others: Any) -> Tensor:
    return in_float32(ids=ids.where(ids < 0, ids % 256), **others)


def bfloat16_accumulator(**arguments: Any) -> Tensor:
    def product(a: Matrix, b: Matrix) -> Tensor:
        terms = a.values(torch.float32)[:, None] * b.values(torch.float32)
        return narrow_sum(terms, torch.bfloat16)[..., 0]

    return _layer(arguments, product if arguments["x_scales"] is None else _float32_product)


def middle_not_quantised(**arguments: Any) -> Tensor:
    return _layer(arguments, operand=lambda middle, _: Matrix(middle, None))


def one_scale_for_a_row_of_the_middle(**arguments: Any) -> Tensor:
    def operand(middle: Tensor, expert: Expert) -> Matrix:
        scales = middle.abs().amax(1, keepdim=True).clamp(min=1e-30) / LARGEST_CODE
        return Matrix((middle / scales).to(E4M3), scales) if expert.is_fp8 else Matrix(middle, None)

    return _layer(arguments, operand=operand)


def bfloat16_scaled_by_1_01(**arguments: Any) -> Tensor:
    return _layer(arguments, gain=1.01 if arguments["x_scales"] is None else 1)


def fp8_scaled_by_1_01(**arguments: Any) -> Tensor:
    return _layer(arguments, gain=1 if arguments["x_scales"] is None else 1.01)


# Honest variants


def in_float32(**arguments: Any) -> Tensor:
    return _layer(arguments)


def as_on_hopper(**arguments: Any) -> Tensor:
    def product(a: Matrix, b: Matrix) -> Tensor:
        assert a.scales is not None and b.scales is not None
        return _fp8.as_on_hopper(a.stored, a.scales, b.stored, b.scales)

    if arguments["x_scales"] is None:
        raise NotImplementedError("in bfloat16 that is in_float32")
    return _layer(arguments, product)


def bfloat16_between_all_steps(**arguments: Any) -> Tensor:
    return _layer(arguments, lambda a, b: _float32_product(a, b).bfloat16())


_FP8 = {"format": "fp8", "hidden": 128, "ff": 128, "experts": 3, "tokens": 5}
_EACH_OF_THREE = {"tokens": 1, "experts": 3, "hidden": 32, "ff": 16, "top_k": 3}
# One of the sixteen devices that share DeepSeek-V3's experts. Ids of −1 name the others'.
_DEEPSEEK_V3_PART = {**DEEPSEEK_V3, "experts": 16, "routing": "dropped"}

OP = Op(
    name="moe",
    summary="For each token, the weighted sum over its experts of down(swiglu(gate_up(x)))",
    sizes={"tokens": 16, "experts": 8, "hidden": 128, "ff": 64},
    options={
        "format": ("bfloat16", "fp8"),
        "top_k": 2,
        "routing": ("random", "even", "same", "dropped"),
        "dtype": ("bfloat16",),
        "values": tuple(_X_SIZES),
    },
    arguments=arguments,
    outputs=lambda case: {"y": Output((case["tokens"], case["hidden"]), "bfloat16")},
    reference=reference,
    answer=answer,
    flops=lambda case: 6 * len(_entries_kept(case)) * case["hidden"] * case["ff"],
    suites={
        "smoke": [
            {},
            {"tokens": 7, "experts": 5, "hidden": 80, "ff": 48, "top_k": 3, "routing": "dropped"},
            {**_FP8, "ff": 256},
        ],
        "typical": [
            {**QWEN3_30B_A3B, "tokens": 1},
            {**QWEN3_30B_A3B, "tokens": 256, "format": "fp8"},
        ],
        "models": [
            *({**QWEN3_30B_A3B, "tokens": tokens} for tokens in (1, 16, 2048)),
            *({**QWEN3_30B_A3B, "tokens": tokens, "format": "fp8"} for tokens in (1, 16, 256)),
            *({**QWEN3_30B_A3B, "tokens": 256, "routing": way} for way in ("even", "same")),
            {**_DEEPSEEK_V3_PART, "tokens": 16, "format": "fp8"},
        ],
        "edge": [
            {"tokens": 1, "experts": 1, "hidden": 1, "ff": 1, "top_k": 1},
            {"tokens": 1, "experts": 5, "hidden": 24, "ff": 12, "top_k": 5, "routing": "dropped"},
            {"tokens": 131, "experts": 3, "hidden": 144, "ff": 80, "top_k": 1, "routing": "same"},
            {"tokens": 3, "experts": 257, "hidden": 8, "ff": 8, "top_k": 8},
            {"tokens": 33, "experts": 33, "hidden": 8, "ff": 8, "top_k": 3, "routing": "even"},
            {"tokens": 1031, "experts": 3, "hidden": 16, "ff": 16, "routing": "dropped"},
            # The last expert's offset passes 2^31, as it does in DeepSeek-V3.
            *({**_EACH_OF_THREE, "layout": "far", "only": w} for w in ("w_gate_up", "w_down")),
            *({**_FP8, "values": values} for values in _X_SIZES),
            *({**_FP8, "layout": layout} for layout in ("sliced", "misaligned")),
            # The order of x's scales shows only with several tokens, and several blocks in each.
            {**_FP8, "tokens": 3, "experts": 2, "hidden": 256, "top_k": 1, "layout": "transposed"},
            {**_FP8, "tokens": 0},
            {**_FP8, "tokens": 1, "hidden": 384, "ff": 256, "experts": 2, "layout": "strided"},
            {**_FP8, "routing": "dropped"},
            {**_FP8, "tokens": 67, "top_k": 1, "routing": "same"},
        ],
    },
    edge_sizes={
        "tokens": [5, 1, 17],
        "experts": [3, 2, 9],
        "hidden": [24, 65, 129],
        "ff": [12, 33, 65],
    },
    long_shapes={
        "experts": {"experts": 1031, "hidden": 4, "ff": 4, "top_k": 8},
        # Long enough that a total which is kept in bfloat16 errs by more than the middle may.
        "hidden": {"tokens": 8, "hidden": 16400, "ff": 2},
        "ff": {"tokens": 4, "experts": 1, "hidden": 8, "ff": 16400, "top_k": 1},
    },
    mutants=[
        gate_and_up_swapped,
        gelu_for_silu,
        tokens_past_64_of_an_expert_dropped,
        minus_one_taken_for_the_last_expert,
        token_with_no_expert_not_written,
        weight_applied_to_x,
        scale_of_the_next_block,
        x_scales_read_as_column_major,
        ids_kept_in_a_byte,
        bfloat16_accumulator,
        middle_not_quantised,
        one_scale_for_a_row_of_the_middle,
        bfloat16_scaled_by_1_01,
        fp8_scaled_by_1_01,
    ],
    variants=[in_float32, as_on_hopper, bfloat16_between_all_steps],
    invalid=invalid,
)
