"""clip_grad_norm(grads, max_norm) -> norm, and grads in place"""

from typing import Any

import torch
from torch import Tensor

from hwbench import Arithmetic, Case, Op, Output
from hwbench_references import _gradients
from hwbench_references._arithmetic import FLUSHED, cut_mantissa, running_sum
from hwbench_references._gradients import SMALL, Clipping, joint_norm, scale_for


def reference(grads: list[Tensor], max_norm: float) -> tuple[list[Tensor], Tensor]:
    _gradients.require_valid({"grads": grads}, {"max_norm": max_norm})
    norm = joint_norm(grads)
    scale = scale_for(norm, max_norm)
    return [grad * scale for grad in grads], norm


def answer(
    grads: list[Tensor], max_norm: float, norm: Tensor | None, arithmetic: Arithmetic
) -> dict[str, tuple[Tensor, Tensor]]:
    clipping, answers = Clipping(grads, max_norm, norm, arithmetic), {}
    for at, grad in enumerate(grads):
        scaled, info = grad.double() * clipping.scale, torch.finfo(grad.dtype)
        error = scaled.abs() * clipping.scale_error
        binade = (scaled.abs() + error).clamp(min=info.tiny).log2().floor().exp2()
        error += binade * (info.eps / 2) + FLUSHED
        # Unclipped values keep their bits, but a NaN may come back as any other.
        untouched = ~scaled.isnan() & (not clipping.scale_error)
        error = error.masked_fill(untouched, 0.0)
        if least := arithmetic.flushed_below(grad.dtype):
            error = error.maximum(scaled.abs().where(scaled.abs() - error < least, 0.0))
        answers[f"grads[{at}]"] = scaled, error
    return {**answers, "norm": (clipping.norm, clipping.norm_error)}


def outputs(case: Case) -> dict[str, Any]:
    grads = [Output(shape, case["dtype"]) for shape in _gradients.shapes(case)]
    return {"grads": grads, "norm": Output((), "float32")}


def _norm(grads: list[Tensor]) -> Tensor:
    return joint_norm([grad.float() for grad in grads])


def _scaled(grads: list[Tensor], norm: Tensor, scale: Tensor) -> Tensor:
    for grad in grads:
        grad.copy_(grad.float() * scale)
    return norm


# Mutants


def each_tensor_clipped_alone(grads: list[Tensor], max_norm: float) -> Tensor:
    return joint_norm([in_float32([grad], max_norm) for grad in grads])


def norm_after_clipping(grads: list[Tensor], max_norm: float) -> Tensor:
    in_float32(grads, max_norm)
    return _norm(grads)


def small_gradients_scaled_up(grads: list[Tensor], max_norm: float) -> Tensor:
    norm = _norm(grads)
    return _scaled(grads, norm, max_norm / norm) if max_norm and norm > 0 else norm


def zero_does_not_disable(grads: list[Tensor], max_norm: float) -> Tensor:
    norm = _norm(grads)
    return _scaled(grads, norm, torch.where(norm > max_norm, max_norm / norm, 1.0))


def squares_in_the_storage_dtype(grads: list[Tensor], max_norm: float) -> Tensor:
    norm = torch.stack([grad.square().float().sum() for grad in grads]).sum().sqrt()
    return _scaled(grads, norm, scale_for(norm, max_norm))


def last_of_an_odd_length_not_counted(grads: list[Tensor], max_norm: float) -> Tensor:
    norm = _norm([grad.flatten()[: max(1, grad.numel() // 2 * 2)] for grad in grads])
    return _scaled(grads, norm, scale_for(norm, max_norm))


def tensors_past_8_skipped(grads: list[Tensor], max_norm: float) -> Tensor:
    norm = _norm(grads)
    return _scaled(grads[:8], norm, scale_for(norm, max_norm))


def bfloat16_by_shifting(grads: list[Tensor], max_norm: float) -> Tensor:
    wide = [grad.float() for grad in grads]
    norm = in_float32(wide, max_norm)
    for grad, scaled in zip(grads, wide, strict=True):
        grad.copy_(cut_mantissa(scaled, 7) if grad.dtype == torch.bfloat16 else scaled)
    return norm


# Honest variants


def in_float32(grads: list[Tensor], max_norm: float) -> Tensor:
    norm = _norm(grads)
    return _scaled(grads, norm, scale_for(norm, max_norm))


def one_running_total(grads: list[Tensor], max_norm: float) -> Tensor:
    total = running_sum(torch.cat([grad.flatten() for grad in grads]).float().square())[0]
    clips = max_norm and total > max_norm**2
    return _scaled(grads, total.sqrt(), total.rsqrt() * max_norm) if clips else total.sqrt()


OP = Op(
    name="clip_grad_norm",
    summary="Scales a list of gradients in place, so that their joint L2 norm is at most max_norm",
    sizes=_gradients.SIZES,
    options={
        "max_norm": 1.0,
        "uneven": True,
        "dtype": ("float32", "bfloat16", "float16"),
        "values": ("normal", "large", "tiny", "constant", "nan", "zeros"),
    },
    arguments=lambda case: {"grads": _gradients.gradients(case), "max_norm": case["max_norm"]},
    outputs=outputs,
    reference=reference,
    answer=answer,
    flops=lambda case: 3 * _gradients.elements(case),
    suites={
        "smoke": [
            {"rows": 33, "cols": 257},
            {**SMALL, "dtype": "bfloat16"},
            {**SMALL, "dtype": "float16", "values": "tiny"},
            {**SMALL, "max_norm": 0.0},
        ],
        "typical": [_gradients.MODELS],
        "models": [_gradients.MODELS, {**_gradients.MODELS, "dtype": "bfloat16"}],
        "edge": [
            {**SMALL, "max_norm": 7.5},
            {**SMALL, "max_norm": 1e-3, "values": "tiny"},
            {"rows": 2, "cols": 3, "tensors": 67},
            *_gradients.PAST_ONE_LAUNCH,
            {**SMALL, "uneven": False},
        ],
    },
    edge_sizes=_gradients.EDGE_SIZES,
    empty_sizes=["rows"],
    mutants=[
        each_tensor_clipped_alone,
        norm_after_clipping,
        small_gradients_scaled_up,
        zero_does_not_disable,
        squares_in_the_storage_dtype,
        last_of_an_odd_length_not_counted,
        tensors_past_8_skipped,
        bfloat16_by_shifting,
    ],
    variants=[in_float32, one_running_total],
    invalid=lambda case: _gradients.out_of_range(case.parameters),
)
