"""rope(x, theta) -> y"""

import math
from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Input, Op, Output
from hwbench_references._models import (
    DECODING,
    DECODING_TOKENS,
    MODELS,
    QWEN3_8B,
    TRAINING,
    TRAINING_TOKENS,
)

_AXES = ("batch", "seq", "heads", "head_dim")


def reference(x: Tensor, theta: float) -> Tensor:
    one = x.new_ones(())
    positions, exponents = _grid(x, torch.float64)
    # An angle in half precision is useless after a few hundred positions. Its cosine is not.
    angles = positions * (Op.in_float32(one) * math.log(theta) * exponents).exp()
    return _turned(x, angles.cos() * one, angles.sin() * one)


def _grid(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Positions [seq, 1, 1], and the power of theta for each pair."""
    _, seq, _, width = x.shape
    positions, pairs = (torch.arange(n, device=x.device).to(dtype) for n in (seq, width // 2))
    return positions[:, None, None], pairs * -2 / width


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    u, v = x.chunk(2, -1)
    return torch.cat([u * cos - v * sin, v * cos + u * sin], -1)


def _shape(case: Case) -> tuple[int, ...]:
    return tuple(case[name] for name in _AXES)


def arguments(case: Case) -> dict[str, Any]:
    return {"x": Input(_shape(case), case["dtype"], case["values"]), "theta": case["theta"]}


def invalid(case: Case) -> str | None:
    if case["head_dim"] % 2:
        return "head_dim must be even"
    return None if case["theta"] >= 1 else "theta must be at least 1"


def _angles(x: Tensor, theta: float) -> Tensor:
    positions, exponents = _grid(x, torch.float32)
    return positions * theta**exponents


def _by(x: Tensor, angles: Tensor) -> Tensor:
    return _turned(x.float(), angles.cos(), angles.sin()).to(x.dtype)


# Mutants


def neighbours_paired(x: Tensor, theta: float) -> Tensor:
    halves = rounded_once(torch.cat([x[..., 0::2], x[..., 1::2]], -1), theta)
    return torch.stack(halves.chunk(2, -1), -1).flatten(-2)


def positions_run_on_across_sequences(x: Tensor, theta: float) -> Tensor:
    return rounded_once(x.flatten(0, 1)[None], theta).view(x.shape)


def rotated_the_other_way(x: Tensor, theta: float) -> Tensor:
    return _by(x, -_angles(x, theta))


def theta_hard_coded(x: Tensor, theta: float) -> Tensor:
    return rounded_once(x, 1e4)


def angles_in_the_storage_dtype(x: Tensor, theta: float) -> Tensor:
    return _by(x, _angles(x, theta).to(x.dtype).float())


def backward_turns_forwards_too(x: Tensor, theta: float) -> Tensor:
    backwards = _by(x, -_angles(x, theta))
    return rounded_once(x.detach(), theta) + (backwards - backwards.detach()).nan_to_num()


_LAST_TABLE: dict[object, Tensor] = {}


def table_cached_without_theta(x: Tensor, theta: float) -> Tensor:
    if (key := (x.shape, x.dtype, x.device)) not in _LAST_TABLE:
        _LAST_TABLE.clear()
        _LAST_TABLE[key] = _angles(x, theta)
    return _by(x, _LAST_TABLE[key])


# Honest variants


def rounded_once(x: Tensor, theta: float) -> Tensor:
    return reference(x.double(), theta).to(x.dtype)


def tables_and_every_step_rounded(x: Tensor, theta: float) -> Tensor:
    angles = _angles(x, theta)
    return _turned(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))


def frequencies_from_exp2(x: Tensor, theta: float) -> Tensor:
    positions, exponents = _grid(x, torch.float32)
    return _by(x, positions * (exponents * math.log2(theta)).exp2())


OP = Op(
    name="rope",
    summary="Rotates elements i and i + head_dim/2 of x [batch, seq, heads, head_dim] "
    "by position · theta^(−2i/head_dim)",
    sizes={"batch": 2, "seq": 64, "heads": 8, "head_dim": 128},
    options={"theta": 1e4},
    arguments=arguments,
    outputs=lambda case: {"y": Output(_shape(case), case["dtype"])},
    reference=reference,
    differentiable=True,
    independent_axes=[{"x": 0, "y": 0}, {"x": 2, "y": 2}],
    flops=lambda case: (6 if case["grad"] else 3) * math.prod(_shape(case)),
    suites={
        "smoke": [
            {"seq": 16},
            {"batch": 1, "seq": 33, "heads": 3, "head_dim": 64, "dtype": "bfloat16"},
            {"seq": 7, "heads": 2, "head_dim": 16, "dtype": "float32", "grad": True},
        ],
        "typical": [
            {"batch": 1, "seq": TRAINING_TOKENS, "heads": QWEN3_8B.heads, "theta": QWEN3_8B.theta}
            | TRAINING
        ],
        "models": [
            {"batch": batch, "seq": seq, "heads": m.heads, "theta": m.theta, **step}
            for m in MODELS
            for batch, seq, step in ((DECODING_TOKENS, 1, DECODING), (1, TRAINING_TOKENS, TRAINING))
        ],
        "edge": [
            {"theta": 5e5},
            {"theta": 37.5, "dtype": "float32", "grad": True},
            {"batch": 1, "seq": 1, "heads": 1, "head_dim": 2},
            *(
                {"batch": 1, "seq": 8209, "heads": 1, "head_dim": 8, "dtype": dtype}
                for dtype in ("float16", "bfloat16", "float32")
            ),
        ],
    },
    edge_sizes={
        "batch": [3, 1, 5],
        "seq": [13, 1, 31, 33, 127, 129, 257],
        "heads": [3, 1, 8, 33, 129],
        "head_dim": [22, 2, 16, 62, 64, 66, 80, 128, 130, 256],
    },
    empty_sizes=["batch", "seq"],
    long_shapes={"head_dim": {"head_dim": 514}},
    mutants=[
        neighbours_paired,
        positions_run_on_across_sequences,
        rotated_the_other_way,
        theta_hard_coded,
        angles_in_the_storage_dtype,
        backward_turns_forwards_too,
        table_cached_without_theta,
    ],
    variants=[rounded_once, tables_and_every_step_rounded, frequencies_from_exp2],
    invalid=invalid,
)
