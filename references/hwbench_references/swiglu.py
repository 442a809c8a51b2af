"""swiglu(gate, up) -> y"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from hwbench import Case, Input, Op, Output
from hwbench_references._arithmetic import LOG2_E, cut_mantissa
from hwbench_references._models import MODELS, QWEN3_8B, STEPS, TRAINING, TRAINING_TOKENS


def reference(gate: Tensor, up: Tensor) -> Tensor:
    return gate * gate.sigmoid() * up


def arguments(case: Case) -> dict[str, Any]:
    shape, values = (case["rows"], case["cols"]), case["values"]
    return {
        "gate": Input(shape, case["dtype"], values),
        "up": Input(shape, case["dtype"], "normal" if values == "nan" else values),
    }


# Mutants


def operands_swapped(gate: Tensor, up: Tensor) -> Tensor:
    return rounded_once(up, gate)


def gelu_for_silu(gate: Tensor, up: Tensor) -> Tensor:
    return (gelu(gate.float()) * up).to(gate.dtype)


def sigmoid_overflows(gate: Tensor, up: Tensor) -> Tensor:
    power = gate.float().exp()
    return (gate * (power / (1 + power)) * up).to(gate.dtype)


def bfloat16_by_shifting(gate: Tensor, up: Tensor) -> Tensor:
    y = reference(gate.float(), up)
    return (cut_mantissa(y, 7) if gate.dtype == torch.bfloat16 else y).to(gate.dtype)


def up_read_with_the_strides_of_gate(gate: Tensor, up: Tensor) -> Tensor:
    return rounded_once(
        gate, up.as_strided(up.shape, gate.stride()) if gate.is_contiguous() else up
    )


def backward_treats_the_sigmoid_as_constant(gate: Tensor, up: Tensor) -> Tensor:
    return (gate.float() * gate.detach().float().sigmoid() * up).to(gate.dtype)


def exponential_overflows_backwards(gate: Tensor, up: Tensor) -> Tensor:
    wide = gate.float()
    return (wide * up / (1 + (-wide).exp())).to(gate.dtype)


def sigmoids_argument_clamped(gate: Tensor, up: Tensor) -> Tensor:
    wide = gate.float()
    return (wide * wide.clamp(-18, 18).sigmoid() * up).to(gate.dtype)


def grid_of_at_least_one_row(gate: Tensor, up: Tensor) -> Tensor:
    return rounded_once(gate, up) if len(gate) else gate.new_zeros(1, gate.shape[1])


# Honest variants


def rounded_once(gate: Tensor, up: Tensor) -> Tensor:
    return reference(gate.double(), up.double()).to(gate.dtype)


def activation_rounded(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def sigmoid_from_exp2(gate: Tensor, up: Tensor) -> Tensor:
    wide = gate.float()
    return (wide * up / (1 + (wide * -LOG2_E).clamp(max=127).exp2())).to(gate.dtype)


def sigmoid_from_tanh(gate: Tensor, up: Tensor) -> Tensor:
    wide = gate.float()
    return (wide * (0.5 * (0.5 * wide).tanh() + 0.5) * up).to(gate.dtype)


OP = Op(
    name="swiglu",
    summary="silu(gate) · up, element by element, for gate and up [rows, cols]",
    sizes={"rows": 32, "cols": 4096},
    arguments=arguments,
    outputs=lambda case: {"y": Output((case["rows"], case["cols"]), case["dtype"])},
    reference=reference,
    differentiable=True,
    independent_axes=[{"gate": 0, "up": 0, "y": 0}],
    flops=lambda case: (15 if case["grad"] else 5) * case["rows"] * case["cols"],
    suites={
        "smoke": [
            {},
            {"rows": 8, "cols": 1000, "dtype": "bfloat16"},
            {"rows": 5, "cols": 257, "dtype": "float32", "grad": True},
        ],
        "typical": [{"rows": TRAINING_TOKENS, "cols": QWEN3_8B.ffn, **TRAINING}],
        "models": [{"rows": rows, "cols": m.ffn, **step} for m in MODELS for rows, step in STEPS],
        "edge": [
            {"rows": 2, "cols": 65537, "dtype": "bfloat16"},
            {"rows": 521, "cols": 5, "dtype": "bfloat16"},
            {"rows": 521, "cols": 5, "grad": True},
            {"rows": 2, "cols": 16411, "dtype": "float32", "grad": True},
        ],
    },
    edge_sizes={
        "rows": [7, 1, 31, 33, 129],
        "cols": [251, 1, 2, 127, 129, 1023, 1025, 4095, 4097, 8193],
    },
    mutants=[
        operands_swapped,
        gelu_for_silu,
        sigmoid_overflows,
        bfloat16_by_shifting,
        up_read_with_the_strides_of_gate,
        backward_treats_the_sigmoid_as_constant,
        exponential_overflows_backwards,
        sigmoids_argument_clamped,
        grid_of_at_least_one_row,
    ],
    variants=[rounded_once, activation_rounded, sigmoid_from_exp2, sigmoid_from_tanh],
)
