"""adamw(params, grads, m, v, step, lr, beta1, beta2, eps, weight_decay, max_norm) -> norm

params, m and v change in place.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from hwbench import Arithmetic, Case, Input, Op, Output
from hwbench_references import _gradients
from hwbench_references._arithmetic import FLUSHED
from hwbench_references._gradients import SMALL, UNIT, Clipping, joint_norm, scale_for

_LISTS = ("params", "grads", "m", "v")
_CHANGED = ("params", "m", "v")
_DEFAULTS = {
    "step": 10,
    "lr": 1e-4,
    "beta1": 0.9,
    "beta2": 0.95,
    "eps": 1e-8,
    "weight_decay": 0.1,
    "max_norm": 1.0,
}
Three = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class _Rule:
    step: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    max_norm: float

    def correction(self, beta: float) -> float:
        return 1 - beta**self.step

    def moments(self, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.beta1 * m + (1 - self.beta1) * g, self.beta2 * v + (1 - self.beta2) * g * g

    def denominator(self, v: Tensor) -> Tensor:
        return (v / self.correction(self.beta2)).sqrt() + self.eps

    def applied(self, p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> Three:
        m, v = self.moments(g, m, v)
        direction = m / self.correction(self.beta1) / self.denominator(v)
        return p - self.lr * (direction + self.weight_decay * p), m, v


def _rule(arguments: dict[str, Any]) -> _Rule:
    return _Rule(**{name: arguments[name] for name in _DEFAULTS})


def _by_tensor(arguments: dict[str, Any]) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(arguments[name] for name in _LISTS), strict=True)


def reference(**arguments: Any) -> tuple[list[Tensor], list[Tensor], list[Tensor], Tensor]:
    _gradients.require_valid({name: arguments[name] for name in _LISTS}, arguments)
    rule, norm = _rule(arguments), joint_norm(arguments["grads"])
    scale = scale_for(norm, rule.max_norm)
    new = [rule.applied(p, g * scale, m, v) for p, g, m, v in _by_tensor(arguments)]
    params, m, v = map(list, zip(*new, strict=True))
    return params, m, v, norm


def answer(
    norm: Tensor | None, arithmetic: Arithmetic, **arguments: Any
) -> dict[str, tuple[Tensor, Tensor]]:
    rule = _rule(arguments)
    clipping = Clipping(arguments["grads"], rule.max_norm, norm, arithmetic)
    answers = {"norm": (clipping.norm, clipping.norm_error)}
    for at, tensors in enumerate(_by_tensor(arguments)):
        p, g, m, v = (tensor.double() for tensor in tensors)
        old = p, g * clipping.scale, m, v
        new = rule.applied(*old)
        errors = _errors(rule, old, new, clipping.scale_error, arithmetic)
        for name, value, error in zip(_CHANGED, new, errors, strict=True):
            answers[f"{name}[{at}]"] = value, error
    return answers


def _errors(
    rule: _Rule,
    old: tuple[Tensor, ...],
    new: Three,
    scale_error: float,
    arithmetic: Arithmetic,
) -> Three:
    """The parameter may be off by what its update may be, and by its own last roundings.

    The betas may be float32, which leaves an absolute error in 1 − beta and in 1 − beta^step.
    """
    (p, g, m, v), (_, new_m, new_v) = old, new

    def of_moment(beta: float, before: Tensor, term: Tensor, term_error: float) -> Tensor:
        weight_error = UNIT + (1 - beta) * (term_error + 6 * UNIT)
        return before.abs() * (6 * UNIT) + term.abs() * weight_error + FLUSHED

    def of_correction(beta: float) -> float:
        return UNIT * (1 + (4 + 2 * rule.step) * beta**rule.step) / rule.correction(beta)

    m_error = of_moment(rule.beta1, m, g, scale_error)
    v_error = of_moment(rule.beta2, v, g * g, 2 * scale_error + 2 * UNIT)
    denominator = rule.denominator(new_v)
    least = rule.denominator((new_v * (1 - of_correction(rule.beta2)) - v_error).clamp(min=0))
    relative = denominator / least - 1 + of_correction(rule.beta1) + 16 * UNIT
    relative += arithmetic.extra_error("sqrt", "division", "division", "division")
    direction_error = (m_error + new_m.abs() * relative) / rule.correction(rule.beta1) / denominator
    kept = p.abs() * (4 * UNIT * (1 + rule.lr * rule.weight_decay))
    return rule.lr * direction_error + kept + FLUSHED, m_error, v_error


def _parameters(normal: Tensor, index: Tensor) -> Tensor:
    """Where a parameter is 0 or small, its new value shows the update in full."""
    return normal * normal.new_tensor([0.0, 1.0, 1e-4, 0.02, 1.0])[index % 5]


def arguments(case: Case) -> dict[str, Any]:
    # The moments have the size of the clipped gradient, so that neither term hides the other.
    size = {"large": 300.0, "tiny": 1e-3}.get(case["values"], 1.0)
    size = min(size, (case["max_norm"] or math.inf) / math.sqrt(_gradients.elements(case)))
    size *= case["step"] > 1

    def listed(values: Callable[[Tensor, Tensor], Tensor]) -> list[Input]:
        return [Input(s, "float32", values, domain="moderate") for s in _gradients.shapes(case)]

    return {
        "params": listed(_parameters),
        "grads": _gradients.gradients(case),
        "m": listed(lambda normal, _: normal * size / 2),
        "v": listed(lambda normal, _: (normal * size).square()),
        **{name: case[name] for name in _DEFAULTS},
    }


def outputs(case: Case) -> dict[str, Any]:
    each = [Output(shape, "float32") for shape in _gradients.shapes(case)]
    return {**dict.fromkeys(_CHANGED, each), "norm": Output((), "float32")}


def _stepped(
    arguments: dict[str, Any], apply: Callable[..., Three] = _Rule.applied, **changed: float
) -> Tensor:
    rule, norm = _rule({**arguments, **changed}), joint_norm(arguments["grads"])
    scale = scale_for(norm, rule.max_norm)
    for p, g, m, v in _by_tensor(arguments):
        for tensor, value in zip((p, m, v), apply(rule, p, g * scale, m, v), strict=True):
            tensor.copy_(value)
    return norm


# Mutants


def step_counted_from_0(**arguments: Any) -> Tensor:
    return _stepped(arguments, step=arguments["step"] + 1)


def step_held_in_16_bits(**arguments: Any) -> Tensor:
    return _stepped(arguments, step=arguments["step"] % 2**16)


def update_a_ten_thousandth_too_long(**arguments: Any) -> Tensor:
    return _stepped(arguments, lr=arguments["lr"] * 1.0001)


def not_clipped(**arguments: Any) -> Tensor:
    return _stepped(arguments, max_norm=0.0)


def gradients_clipped_in_place(**arguments: Any) -> Tensor:
    norm = _stepped(arguments)
    for grad in arguments["grads"]:
        grad *= scale_for(norm, arguments["max_norm"])
    return norm


def decay_added_to_the_gradient(**arguments: Any) -> Tensor:
    def apply(rule: _Rule, p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> Three:
        return replace(rule, weight_decay=0.0).applied(p, g + rule.weight_decay * p, m, v)

    return _stepped(arguments, apply)


def decay_after_the_update(**arguments: Any) -> Tensor:
    norm = _stepped(arguments, weight_decay=0.0)
    for p in arguments["params"]:
        p *= 1 - arguments["lr"] * arguments["weight_decay"]
    return norm


def eps_added_before_the_correction(**arguments: Any) -> Tensor:
    rule = _rule(arguments)
    return _stepped(arguments, eps=rule.eps / math.sqrt(rule.correction(rule.beta2)))


# Honest variants


def as_torch_orders_it(**arguments: Any) -> Tensor:
    def apply(rule: _Rule, p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> Three:
        m, v = m.lerp(g, 1 - rule.beta1), (v * rule.beta2).addcmul(g, g, value=1 - rule.beta2)
        denominator = v.sqrt() / math.sqrt(rule.correction(rule.beta2)) + rule.eps
        decayed = p * (1 - rule.lr * rule.weight_decay)
        return decayed.addcdiv(m, denominator, value=-rule.lr / rule.correction(rule.beta1)), m, v

    return _stepped(arguments, apply)


def settings_in_float32(**arguments: Any) -> Tensor:
    narrow = {name: float(np.float32(arguments[name])) for name in _DEFAULTS if name != "step"}
    return _stepped(arguments, _Rule.applied, **narrow)


_BOLD = {"lr": 0.1, "beta1": 0.8, "beta2": 0.999, "eps": 1e-3, "weight_decay": 0.3}

OP = Op(
    name="adamw",
    summary="One AdamW step, in place, on lists of float32 tensors, with the gradient clipped",
    sizes=_gradients.SIZES,
    options={
        **_DEFAULTS,
        "uneven": True,
        "dtype": ("float32",),
        "values": ("normal", "large", "tiny", "nan", "zeros"),
    },
    arguments=arguments,
    outputs=outputs,
    reference=reference,
    answer=answer,
    flops=lambda case: 16 * _gradients.elements(case),
    suites={
        "smoke": [
            {"rows": 33, "cols": 257},
            {**SMALL, "step": 1},
            {**SMALL, "step": 2**16 + 1, "lr": 0.1, "max_norm": 7.5},
            {**SMALL, "beta1": 0.8, "beta2": 0.999, "eps": 1e-3},
        ],
        "models": [_gradients.MODELS],
        "edge": [
            {**SMALL, **_BOLD, "step": 1},
            {**SMALL, "step": 1, "values": "zeros"},
            {**SMALL, "step": 2, "max_norm": 0.0, "weight_decay": 0.0},
            {**SMALL, **_BOLD, "step": 1000},
            {**SMALL, "beta1": 0.0, "beta2": 0.0},
            {**SMALL, "lr": 0.0},
            {**SMALL, **_BOLD, "step": 2**16 + 1, "max_norm": 7.5},
            {**SMALL, "uneven": False},
            {"rows": 2, "cols": 3, "tensors": 41},
            *_gradients.PAST_ONE_LAUNCH,
        ],
    },
    edge_sizes=_gradients.EDGE_SIZES,
    empty_sizes=["rows"],
    mutants=[
        step_counted_from_0,
        step_held_in_16_bits,
        update_a_ten_thousandth_too_long,
        not_clipped,
        gradients_clipped_in_place,
        decay_added_to_the_gradient,
        decay_after_the_update,
        eps_added_before_the_correction,
    ],
    variants=[as_torch_orders_it, settings_in_float32],
    invalid=lambda case: _gradients.out_of_range(case.parameters),
)
