"""sum_lstm(states, z4, prev_cell, w_cell, b_cell, w_state, b_state, alpha, eps_cell, eps_state)

-> h, c. The cell of the Arctic LSTM speculator.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Input, Op, Output
from hwbench_references._arithmetic import LOG2_E, narrow_sum, padded, running_sum
from hwbench_references.rms_norm import rms

_OPTIONAL = ("w_cell", "b_cell", "w_state", "b_state")
Outputs = tuple[Tensor, Tensor]


def reference(
    states: Tensor,
    z4: Tensor,
    prev_cell: Tensor,
    w_cell: Tensor | None,
    b_cell: Tensor | None,
    w_state: Tensor | None,
    b_state: Tensor | None,
    alpha: float,
    eps_cell: float,
    eps_state: float,
    *,
    norm: Callable[[Tensor, float], Tensor] = rms,
    sigmoid: Callable[[Tensor], Tensor] = torch.sigmoid,
    activation: Callable[[Tensor], Tensor] | None = None,
) -> Outputs:
    """The definition, with keywords for the parts that mutants and variants replace."""

    def activated(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        x = norm(x, eps)
        x = x if weight is None else x * weight
        x = x if bias is None else x + bias
        return activation(x) if activation else x * sigmoid(1.702 * x)

    f, i, o, g = (states + alpha * z4).chunk(4, -1)
    c = prev_cell * sigmoid(f) + activated(g, w_cell, b_cell, eps_cell) * sigmoid(i)
    return activated(c, w_state, b_state, eps_state) * sigmoid(o), c


def arguments(case: Case) -> dict[str, Any]:
    batch, dim, dtype, values = case["batch"], case["dim"], case["dtype"], case["values"]
    return {
        "states": Input((batch, 4 * dim), dtype, values),
        "z4": Input((batch, 4 * dim), dtype, "normal" if values == "nan" else values),
        "prev_cell": Input((batch, dim), dtype, "normal" if values == "nan" else values),
        **{name: Input((dim,), dtype) if case[name] else None for name in _OPTIONAL},
        **{name: case[name] for name in ("alpha", "eps_cell", "eps_state")},
    }


def _in(working: torch.dtype, given: dict[str, Any], **changes: Any) -> Outputs:
    """The cell computed in the `working` dtype, with some arguments or parts changed."""
    merged = {**given, **changes}
    merged.update({n: v.to(working) for n, v in merged.items() if isinstance(v, Tensor)})
    h, c = reference(**merged)
    return h.to(given["states"].dtype), c.to(given["states"].dtype)


def _norm_with(total: Callable[[Tensor], Tensor]) -> Callable[[Tensor, float], Tensor]:
    return lambda x, eps: x / (total(x * x / x.shape[1]) + eps).sqrt()


# Mutants


def gates_in_torchs_order(**given: Any) -> Outputs:
    def reordered(gates: Tensor) -> Tensor:
        i, f, g, o = gates.chunk(4, -1)
        return torch.cat([f, i, o, g], -1)

    return _in(torch.float32, given, states=reordered(given["states"]), z4=reordered(given["z4"]))


def exact_gelu(**given: Any) -> Outputs:
    return _in(torch.float32, given, activation=torch.nn.functional.gelu)


def eps_swapped(**given: Any) -> Outputs:
    return _in(torch.float32, given, eps_cell=given["eps_state"], eps_state=given["eps_cell"])


def alpha_hard_coded(**given: Any) -> Outputs:
    return _in(torch.float32, given, alpha=0.1)


def bias_only_with_its_weight(**given: Any) -> Outputs:
    return _in(torch.float32, given, b_state=None if given["w_state"] is None else given["b_state"])


def mean_over_the_padded_width(**given: Any) -> Outputs:
    return _in(torch.float32, given, norm=lambda x, eps: rms(padded(x, 32), eps)[:, : x.shape[1]])


def half_precision_accumulator(**given: Any) -> Outputs:
    dtype = given["states"].dtype
    return _in(torch.float32, given, norm=_norm_with(lambda terms: narrow_sum(terms, dtype)))


def sigmoid_overflows(**given: Any) -> Outputs:
    return _in(torch.float32, given, sigmoid=lambda x: x.exp() / (1 + x.exp()))


# Honest variants


def rounded_once(**given: Any) -> Outputs:
    return _in(torch.float64, given)


def every_step_rounded(**given: Any) -> Outputs:
    return _in(given["states"].dtype, given, norm=lambda x, eps: rms(x.float(), eps).to(x.dtype))


def exp2_and_running_totals(**given: Any) -> Outputs:
    return _in(
        torch.float32,
        given,
        norm=_norm_with(running_sum),
        sigmoid=lambda x: 1 / (1 + (x * -LOG2_E).exp2()),
    )


def sigmoid_from_tanh(**given: Any) -> Outputs:
    return _in(torch.float32, given, sigmoid=lambda x: 0.5 * (0.5 * x).tanh() + 0.5)


OP = Op(
    name="sum_lstm",
    summary="The cell of the Arctic LSTM speculator. f, i, o, g are the quarters of "
    "states + alpha·z4; c = prev_cell·sigmoid(f) + act(g)·sigmoid(i), and h = act(c)·sigmoid(o). "
    "act(x) is y·sigmoid(1.702·y) for y = x / sqrt(mean(x²) + eps) · w + b, with the cell's eps, "
    "w and b for g, and the state's for c. Each w and b may be None",
    sizes={"batch": 32, "dim": 4096},
    options={**dict.fromkeys(_OPTIONAL, True), "alpha": 0.1, "eps_cell": 1e-6, "eps_state": 1e-6},
    arguments=arguments,
    outputs=lambda case: dict.fromkeys("hc", Output((case["batch"], case["dim"]), case["dtype"])),
    reference=reference,
    independent_axes=[dict.fromkeys(["states", "z4", "prev_cell", "h", "c"], 0)],
    flops=lambda case: 44 * case["batch"] * case["dim"],
    suites={
        "smoke": [
            {},
            {"batch": 4, "dim": 1000, "dtype": "bfloat16"},
            {"batch": 3, "dim": 257, "dtype": "float32"},
        ],
        "typical": [{"batch": 1}, {"batch": 4096}],
        "models": [{"batch": 1}, {"batch": 256}, {"batch": 4096}],
        "edge": [
            {"batch": 1, "dim": 32771, "dtype": "float16"},
            {"batch": 1, "dim": 32771, "dtype": "bfloat16"},
            {"batch": 1, "dim": 32771, "dtype": "float32"},
            {"batch": 3, "dim": 17, "values": "offset"},
            {"alpha": -0.7, "eps_cell": 0.3, "eps_state": 0.02},
            {"dtype": "float32", "values": "tiny", "eps_cell": 3e-5},
            dict.fromkeys(_OPTIONAL, False),
            *(
                {"batch": 2, "dim": 72, **dict(zip(_OPTIONAL, present, strict=True))}
                for present in product((True, False), repeat=len(_OPTIONAL))
            ),
        ],
    },
    edge_sizes={
        "batch": [3, 1, 31, 33, 137],
        "dim": [251, 1, 2, 31, 33, 127, 129, 1023, 1025, 4095, 4097, 8191, 8193],
    },
    mutants=[
        gates_in_torchs_order,
        exact_gelu,
        eps_swapped,
        alpha_hard_coded,
        bias_only_with_its_weight,
        mean_over_the_padded_width,
        half_precision_accumulator,
        sigmoid_overflows,
    ],
    variants=[rounded_once, every_step_rounded, exp2_and_running_totals, sigmoid_from_tanh],
)
