"""matmul(a, b) -> c"""

import math
import re
from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Input, Op, Output
from hwbench_references._arithmetic import cut_mantissa, matrix_dtype, three_tf32_products
from hwbench_references._models import MODELS, QWEN3_8B, STEPS

_GGML_DTYPES = {0: "float32", 1: "float16", 30: "bfloat16"}


def reference(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def arguments(case: Case) -> dict[str, Any]:
    def one_infinity(normal: Tensor, index: Tensor) -> Tensor:
        return normal.masked_fill(index == 0, torch.inf)

    values = case["values"]
    # Scaling both operands would only push every float16 result out of range.
    b_values = values if values in ("offset", "constant", "tied") else "normal"
    a_values = one_infinity if values == "inf" else values
    return {
        "a": Input((case["m"], case["k"]), case["dtype"], a_values),
        "b": Input((case["k"], case["n"]), case["dtype"], b_values),
    }


def from_gguf(ggml_id: int, rows: int, k: int) -> dict[str, Any]:
    """The stored matrix is a, and b is one token."""
    if ggml_id not in _GGML_DTYPES:
        raise NotImplementedError("matmul takes F32, F16 and BF16")
    return {"m": rows, "n": 1, "k": k, "dtype": _GGML_DTYPES[ggml_id]}


def recorded(input: Tensor, other: Any = None, **named: Any) -> dict[str, Any]:
    other = named.get("mat2", other)
    k, n = other.shape[-2:] if other.dim() > 1 else (len(other), 1)
    if other.dim() <= 2:
        return {"m": input.numel() // k, "n": n, "k": k}
    calls = torch.broadcast_shapes(input.shape[:-2], other.shape[:-2]).numel()
    return {"m": input.shape[-2:-1].numel(), "n": n, "k": k, "calls": calls}


def recorded_linear(input: Tensor, weight: Tensor, bias: Any = None) -> dict[str, Any]:
    return recorded(input, weight.t())


def recorded_einsum(equation: str, *operands: Any) -> dict[str, Any]:
    operands = operands[0] if len(operands) == 1 else operands
    found = re.fullmatch(r"(\w+),(\w+)->(\w*)", equation.replace(" ", ""))
    if not found:
        raise NotImplementedError(f"the einsum {equation} is not of the form ab,bc->ac")
    left, right, kept = map(set, found.groups())
    sizes = dict(zip(found[1] + found[2], operands[0].shape + operands[1].shape, strict=True))
    if not left & right - kept:
        raise NotImplementedError(f"the einsum {equation} sums no products")
    axes = {"m": left - right, "n": right - left, "k": left & right - kept}
    axes["calls"] = left & right & kept
    return {name: math.prod(sizes[axis] for axis in group) for name, group in axes.items()}


def recorded_projections(*operands: Any, **_: Any) -> list[dict[str, Any]]:
    """Of torch.nn.MultiheadAttention: its queries, keys, values and output."""
    query, key, value, width = operands[:4]
    return [
        {"m": x.shape[:-1].numel(), "n": width, "k": x.shape[-1]}
        for x in (query, key, value, query)
    ]


def recorded_tensordot(a: Tensor, b: Tensor, dims: Any = 2, **_: Any) -> dict[str, Any]:
    k = math.prod(b.shape[:dims] if isinstance(dims, int) else (b.shape[i] for i in dims[1]))
    return {"m": a.numel() // k, "n": b.numel() // k, "k": k}


def _in_slices(a: Tensor, b: Tensor, width: int, accumulator: torch.dtype) -> Tensor:
    total = a.new_zeros((len(a), b.shape[1]), dtype=accumulator)
    for left, right in zip(a.float().split(width, 1), b.float().split(width, 0), strict=True):
        total = (total + left @ right).to(accumulator)
    return total.to(a.dtype)


# Mutants


def tf32_for_float32(a: Tensor, b: Tensor) -> Tensor:
    return (cut_mantissa(a.float(), 10) @ cut_mantissa(b.float(), 10)).to(a.dtype)


def half_precision_accumulator(a: Tensor, b: Tensor) -> Tensor:
    return _in_slices(a, b, 64, a.dtype)


def last_partial_slice_of_k_dropped(a: Tensor, b: Tensor) -> Tensor:
    whole = max(len(b) // 32 * 32, 32)
    return (a[:, :whole].float() @ b[:whole].float()).to(a.dtype)


def b_assumed_row_major(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() @ b.as_strided(b.shape, (b.shape[1], 1)).float()).to(a.dtype)


def grid_rounded_down(a: Tensor, b: Tensor) -> Tensor:
    c = torch.empty((len(a), b.shape[1]), dtype=a.dtype, device=a.device)
    whole = max(len(a) // 64 * 64, 64)
    c[:whole] = a[:whole].float() @ b.float()
    return c


def bfloat16_by_shifting(a: Tensor, b: Tensor) -> Tensor:
    c = a.float() @ b.float()
    return (cut_mantissa(c, 7) if a.dtype == torch.bfloat16 else c).to(a.dtype)


def result_clamped_to_finite(a: Tensor, b: Tensor) -> Tensor:
    largest = torch.finfo(a.dtype).max
    return (a.float() @ b.float()).clamp(-largest, largest).to(a.dtype)


def bfloat16_through_float16(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != torch.bfloat16:
        return rounded_once(a, b)
    return (a.half().float() @ b.half().float()).bfloat16()


# Honest variants


def rounded_once(a: Tensor, b: Tensor) -> Tensor:
    return (a.double() @ b.double()).to(a.dtype)


def short_slices_of_k(a: Tensor, b: Tensor) -> Tensor:
    return _in_slices(a, b, 8, torch.float32)


def k_reversed(a: Tensor, b: Tensor) -> Tensor:
    return (a.float().flip(1) @ b.float().flip(0)).to(a.dtype)


def three_tf32s(a: Tensor, b: Tensor) -> Tensor:
    return three_tf32_products(a.float(), b.float()).to(a.dtype)


OP = Op(
    name="matmul",
    summary="a [m, k] @ b [k, n]; float32 means float32, unless the case says tf32=true",
    sizes={"m": 128, "n": 128, "k": 256},
    options={"tf32": False},
    extra_values=["inf"],
    arguments=arguments,
    outputs=lambda case: {"c": Output((case["m"], case["n"]), case["dtype"])},
    reference=reference,
    differentiable=True,
    independent_axes=[{"a": 0, "c": 0}],
    flops=lambda case: (6 if case["grad"] else 2) * case["m"] * case["n"] * case["k"],
    matrix_dtype=matrix_dtype,
    suites={
        "smoke": [
            {},
            {"m": 33, "n": 72, "k": 200, "dtype": "bfloat16"},
            {"m": 65, "n": 47, "k": 129, "dtype": "float32"},
        ],
        "typical": [
            {"m": rows, "n": QWEN3_8B.ffn, "k": QWEN3_8B.dim, **step} for rows, step in STEPS
        ],
        "models": [
            *({"m": rows, "n": m.ffn, "k": m.dim, **step} for m in MODELS for rows, step in STEPS),
            {"m": 4096, "n": 4096, "k": 4096, "dtype": "bfloat16"},
        ],
        "edge": [
            {"m": 5, "n": 19, "k": 8209, "dtype": "float16"},
            {"m": 5, "n": 19, "k": 8209, "dtype": "bfloat16"},
            {"m": 5, "n": 19, "k": 8209, "dtype": "float32"},
            {"m": 3, "n": 5, "k": 4099, "dtype": "float32", "values": "constant"},
            {"m": 257, "n": 255, "k": 33, "dtype": "bfloat16"},
            {"m": 2311, "n": 5, "k": 17},
            {"m": 5, "n": 2311, "k": 17},
            {"m": 1153, "n": 263, "k": 3, "dtype": "bfloat16"},
            {"m": 128, "n": 128, "k": 4096, "dtype": "float16"},
            {"m": 256, "n": 256, "k": 128, "dtype": "float32"},
            {"m": 256, "n": 256, "k": 128, "dtype": "bfloat16"},
            {"m": 64, "n": 64, "k": 64, "dtype": "float32", "tf32": True},
            *({"layout": "transposed", "only": name} for name in "ab"),
        ],
    },
    edge_sizes={
        "m": [37, 1, 63, 65, 127, 129],
        "n": [41, 1, 63, 65, 127, 129],
        "k": [61, 1, 15, 17, 63, 65, 127, 129, 521],
    },
    empty_sizes=["m", "n", "k"],
    mutants=[
        tf32_for_float32,
        half_precision_accumulator,
        last_partial_slice_of_k_dropped,
        b_assumed_row_major,
        grid_rounded_down,
        bfloat16_by_shifting,
        result_clamped_to_finite,
        bfloat16_through_float16,
    ],
    variants=[rounded_once, short_slices_of_k, k_reversed, three_tf32s],
    from_gguf=from_gguf,
    recorded_from={
        **{
            getattr(owner, name): rule
            for owner in (torch, Tensor)
            for names, rule in (
                (("matmul", "mm", "bmm"), recorded),
                (("addmm", "baddbmm"), lambda _, a, b, **__: recorded(a, b)),
            )
            for name in names
        },
        torch.linalg.matmul: recorded,
        torch.einsum: recorded_einsum,
        torch.tensordot: recorded_tensordot,
        torch.nn.functional.linear: recorded_linear,
        torch.nn.functional.multi_head_attention_forward: recorded_projections,
    },
)
