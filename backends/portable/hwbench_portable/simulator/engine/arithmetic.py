"""The steps that work lane by lane. Each takes its result's kind, and then what Triton passes."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from hwbench_portable.simulator.engine.batch import running
from hwbench_portable.simulator.engine.blocks import UNSIGNED, Array, Block, Kind, chosen, either
from hwbench_portable.simulator.engine.floats import converted, numbers

Step = Callable[..., Any]


def lanewise(function: Callable[..., Array], kind: Kind, *operands: Block) -> Block:
    result = converted(function(*map(numbers, operands)), kind)
    return Block(kind, result, reduce(either, [operand.undefined for operand in operands]))


def _binary(function: Callable[..., Array], on_bits: Callable[..., Array] | None = None) -> Step:
    """`on_bits` is for int1, where NumPy's booleans would not wrap."""

    def step(kind: Kind, a: Block, b: Block) -> Block:
        if a.kind.is_narrow:
            return lanewise(function, kind, a, b)
        data = (on_bits if on_bits and kind.name == "int1" else function)(a.data, b.data)
        if data.dtype != kind.storage:
            data = data.astype(kind.storage)
        return Block(kind, data, either(a.undefined, b.undefined))

    return step


def _absorbing(function: Callable[..., Array], absorbs: Callable[[Array], Array]) -> Step:
    """For integers, where `0 & x` and `0 * x` are defined whatever x is. `0.0 * x` may be NaN."""

    def step(kind: Kind, a: Block, b: Block) -> Block:
        undefined = either(a.undefined, b.undefined)
        if undefined is not None:
            for operand in (a, b):
                settles = absorbs(operand.data)
                if operand.undefined is not None:
                    settles = settles & (operand.undefined == 0)
                undefined = undefined * ~settles
        return Block(kind, function(a.data, b.data), undefined)

    return step


def _partial(function: Callable[..., Array], lacks: Callable[[Array], Array], why: str) -> Step:
    """For integers. Chips differ in what they give for the second operands that it `lacks`."""
    total = _binary(function)

    def step(kind: Kind, a: Block, b: Block) -> Block:
        result: Block = total(kind, a, b)
        if np.count_nonzero(spoilt := lacks(b.data)):
            if b.undefined is not None:
                spoilt = spoilt & (b.undefined == 0)
            result.undefined = either(result.undefined, spoilt * running.batch.cause(why))
        return result

    return step


def _is_too_far(shifts: Array) -> Array:
    return shifts.view(UNSIGNED[shifts.itemsize]) >= 8 * shifts.itemsize


def _is_zero(data: Array) -> Array:
    return data == 0


def _quotient(a: Array, b: Array) -> Array:
    """Rounded towards zero, as in C."""
    return (a - np.fmod(a, b)) // b


def _shift_right(signedness: str, a: Array, b: Array) -> Array:
    dtype = f"{signedness}{a.itemsize}"
    return a.view(dtype) >> b.view(dtype)


def high_product(a: Array, b: Array) -> Array:
    """The upper half of the full product."""
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return ((a.astype(wide) * b.astype(wide)) >> (8 * a.itemsize)).astype(a.dtype)


def _umulhi(a: Array, b: Array) -> Array:
    return high_product(a.view(UNSIGNED[a.itemsize]), b.view(UNSIGNED[b.itemsize]))


def _fma(a: Array, b: Array, c: Array) -> Array:
    return a.astype(np.longdouble if a.itemsize == 8 else np.float64) * b + c


def through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Array]:
    """For the special functions that NumPy lacks."""
    return lambda x: function(torch.from_numpy(x.astype(np.float64))).numpy()


def _clamp(kind: Kind, x: Block, low: Block, high: Block, nans: Any) -> Block:
    most, least = (np.fmax, np.fmin) if nans.name == "NONE" else (np.maximum, np.minimum)
    return lanewise(lambda x, low, high: least(most(x, low), high), kind, x, low, high)


def _cast(kind: Kind, source: Block, mode: Any = None) -> Block:
    towards_zero = getattr(mode, "name", None) == "RTZ"
    return Block(kind, converted(numbers(source), kind, towards_zero), source.undefined)


def bitcast(kind: Kind, source: Block) -> Block:
    return Block(kind, source.whole().view(kind.storage), source.undefined, source.origin)


def _address(kind: Kind, pointer: Block) -> Block:
    return Block(kind, pointer.whole().view(kind.storage), pointer.undefined)


def select(kind: Kind, condition: Block, a: Block, b: Block) -> Block:
    if condition.data.ndim < a.data.ndim:
        condition = condition.rearranged(condition.kind, lambda x: x.reshape(-1, *kind.ones))
    result = chosen(kind, condition.data, a, b)
    result.undefined = either(result.undefined, condition.undefined)
    return result


def _comparison(function: Callable[..., Array]) -> Step:
    def step(kind: Kind, a: Block, b: Block) -> Block:
        return Block(kind, function(numbers(a), numbers(b)), either(a.undefined, b.undefined))

    return step


_BINARY: dict[str, Callable[..., Array]] = {
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
    "fdiv precise_divf approx_divf": np.divide,
    "frem": np.fmod,
    "xor": np.bitwise_xor,
    "minsi minui minimumf": np.minimum,
    "maxsi maxui maximumf": np.maximum,
    "minnumf": np.fmin,
    "maxnumf": np.fmax,
    "umulhi": _umulhi,
}
_DIVISIONS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("sdiv", "udiv"), _quotient),
    **dict.fromkeys(("srem", "urem"), np.fmod),
}
_SHIFTS: dict[str, Callable[..., Array]] = {
    "shl": np.left_shift,
    "lshr": partial(_shift_right, "u"),
    "ashr": partial(_shift_right, "i"),
}
_BY_ZERO = "an integer division by zero at {}"
_TOO_FAR = "a shift at {} by a count that is negative, or not below its type's width"
_COMPARISONS: dict[str, Callable[..., Array]] = {
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "EQ": np.equal,
    "NE": np.not_equal,
}
_OTHERS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tanh")},
    "floor": np.floor,
    "ceil": np.ceil,
    "sqrt precise_sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": through_torch(torch.erf),
    "fabs iabs": np.abs,
    "fneg": np.negative,
    "fma": _fma,
}
_CASTS = "si_to_fp ui_to_fp fp_to_si fp_to_ui fp_ext fp_trunc fp_to_fp int_cast"

STEPS: dict[str, Step] = {
    **{name: _binary(f) for names, f in _BINARY.items() for name in names.split()},
    **{name: _partial(f, _is_zero, _BY_ZERO) for name, f in _DIVISIONS.items()},
    **{name: _partial(f, _is_too_far, _TOO_FAR) for name, f in _SHIFTS.items()},
    **{name: partial(lanewise, f) for names, f in _OTHERS.items() for name in names.split()},
    **{
        prefix + name: _comparison(function)
        for name, function in _COMPARISONS.items()
        for prefix in ("icmp", "icmpS", "icmpU", "fcmpO", "fcmpU")
    },
    **dict.fromkeys(_CASTS.split(), _cast),
    "add": _binary(np.add, np.bitwise_xor),
    "sub": _binary(np.subtract, np.bitwise_xor),
    "mul": _absorbing(np.multiply, _is_zero),
    "and": _absorbing(np.bitwise_and, _is_zero),
    "or": _absorbing(np.bitwise_or, lambda data: ~data == 0),
    "clampf": _clamp,
    "bitcast": bitcast,
    "ptr_to_int": _address,
    "select": select,
}
