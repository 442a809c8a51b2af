"""libdevice's functions by name. They are worked out in higher precision, and rounded once."""

import re
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import torch
import triton.language as tl

from hwbench_portable.simulator.engine.arithmetic import bitcast, high_product, through_torch
from hwbench_portable.simulator.engine.batch import running
from hwbench_portable.simulator.engine.blocks import UNSIGNED, Array, Block, either, kind_of, plain
from hwbench_portable.simulator.engine.floats import converted, numbers, scalar
from hwbench_portable.simulator.engine.tracing import lacking

Function = Callable[..., Array]


def _norm(*parts: Array) -> Array:
    return reduce(np.hypot, parts)


def _round_away(x: Array) -> Array:
    return np.trunc(x) + np.sign(x) * (np.abs(x - np.trunc(x)) >= 0.5)


def _sinpi(x: Array) -> Array:
    nearest = np.rint(x)
    return np.sin(np.pi * (x - nearest)) * (1 - 2 * np.abs(np.fmod(nearest, 2)))


def _gamma(x: Array) -> Array:
    return np.exp(through_torch(torch.lgamma)(x)) * np.where(x < 0, np.sign(_sinpi(x)), 1)


def _remainder(x: Array, y: Array) -> Array:
    rest = np.fmod(x, 2 * y)
    return np.where(np.isinf(y), rest, rest - y * np.rint(rest / y))


def _logb(x: Array) -> Array:
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log2(np.abs(x)))


def _bessel(first: Function, second: Function, order: Array, x: Array) -> Array:
    """Of the second kind, for which the upward recurrence is stable."""
    below, at = first(x), second(x)
    for n in range(1, int(order.max())):
        below, at = np.where(n < order, at, below), np.where(n < order, 2 * n / x * at - below, at)
    return np.where(order < 0, np.nan, np.where(order == 0, below, at))


def _bessel_j(order: Array, x: Array) -> Array:
    """Bessel's integral, on which the midpoint rule converges geometrically."""
    points = 64 + int(order.max()) + int(min(np.nanmax(np.abs(x), initial=0), 1e5))
    angles = (np.arange(points) + 0.5) * np.pi / points
    return reduce(np.add, (np.cos(order * t - x * np.sin(t)) for t in angles)) / points


def _bits(x: Array) -> Array:
    """Along a new last axis, lowest first."""
    words = x.view(UNSIGNED[x.itemsize])
    return (words[..., None] >> np.arange(8 * x.itemsize, dtype=words.dtype)) & 1


def _from_bits(bits: Array) -> Array:
    return (bits << np.arange(bits.shape[-1], dtype=bits.dtype)).sum(-1, dtype=bits.dtype)


def _byte_perm(x: Array, y: Array, selectors: Array) -> Array:
    both = _joined(y, x).view(np.int64)
    picked = (((both >> 8 * ((selectors >> 4 * n) & 7)) & 0xFF) << 8 * n for n in range(4))
    return reduce(np.bitwise_or, picked)


def _joined(high: Array, low: Array) -> Array:
    return ((high.astype(np.int64) << 32) | low.view(np.uint32)).view(np.float64)


_NUMPY = "floor ceil trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh"
_SPECIAL = "erf erfc erfcx erfinv"
_Y0, _Y1 = through_torch(torch.special.bessel_y0), through_torch(torch.special.bessel_y1)
# Their operands are converted to float64, and their result has the dtype of the first float.
_FLOATS: dict[str, Function] = {
    **{name: getattr(np, name) for name in f"{_NUMPY} tanh hypot fmod copysign".split()},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ["sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"]
    },
    **{name: through_torch(getattr(torch.special, name)) for name in _SPECIAL.split()},
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *parts: 1 / _norm(*parts)),
    **dict.fromkeys(("ldexp", "scalbn"), lambda x, n: np.ldexp(x, n.astype(np.int32))),
    "nearbyint": np.rint,
    "round": _round_away,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rcp": np.reciprocal,
    "exp10": partial(np.power, 10.0),
    "pow": np.power,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "divide": np.divide,
    "fma": lambda a, b, c: a.astype(np.longdouble) * b + c,
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "remainder": _remainder,
    "saturatef": lambda x: np.fmin(np.fmax(x, 0), 1),
    "sinpi": _sinpi,
    "cospi": lambda x: _sinpi(0.5 - np.abs(np.fmod(x, 2))),
    "logb": _logb,
    "lgamma": through_torch(torch.lgamma),
    "tgamma": _gamma,
    "erfcinv": lambda x: -through_torch(torch.special.ndtri)(x / 2) / np.sqrt(2),
    "normcdf": lambda x: through_torch(torch.erfc)(-x / np.sqrt(2)) / 2,
    "normcdfinv": through_torch(torch.special.ndtri),
    "j0": partial(_bessel_j, np.array(0)),
    "j1": partial(_bessel_j, np.array(1)),
    "jn": _bessel_j,
    "y0": _Y0,
    "y1": _Y1,
    "yn": partial(_bessel, _Y0, _Y1),
    "cyl_bessel_i0": through_torch(torch.special.i0),
    "cyl_bessel_i1": through_torch(torch.special.i1),
}
# They take their operands as they are. None stands for the first operand's dtype.
_OTHERS: dict[str, tuple[Function, Any]] = {
    "abs": (np.abs, None),
    "nextafter": (np.nextafter, None),
    "isnan": (np.isnan, tl.int1),
    "isinf": (np.isinf, tl.int1),
    "finitef": (np.isfinite, tl.int1),
    "isfinited": (np.isfinite, tl.int1),
    "signbit": (np.signbit, tl.int32),
    "ilogb": (_logb, tl.int32),
    "llrint": (np.rint, tl.int64),
    "llround": (_round_away, tl.int64),
    "popc": (lambda x: _bits(x).sum(-1), tl.int32),
    "clz": (lambda x: (_bits(x)[..., ::-1].cumsum(-1) == 0).sum(-1), tl.int32),
    "ffs": (lambda x: (_bits(x).argmax(-1) + 1) * (x != 0), tl.int32),
    "brev": (lambda x: _from_bits(_bits(x)[..., ::-1]), None),
    "byte_perm": (_byte_perm, tl.int32),
    "mulhi": (high_product, None),
    "mul24": (lambda a, b: (a << 8 >> 8) * (b << 8 >> 8), None),
    "sad": (lambda a, b, c: np.abs(a.astype(np.int64) - b) + c, None),
    "hadd": (lambda a, b: (a.astype(np.int64) + b) >> 1, None),
    "rhadd": (lambda a, b: (a.astype(np.int64) + b + 1) >> 1, None),
    "hiloint2double": (_joined, tl.float64),
    "double2hiint": (lambda x: x.view(np.int64) >> 32, tl.int32),
    "double2loint": (lambda x: x.view(np.int64), tl.int32),
}
_C_TYPES = {
    "float": tl.float32,
    "double": tl.float64,
    "int": tl.int32,
    "uint": tl.uint32,
    "ll": tl.int64,
    "longlong": tl.int64,
    "ull": tl.uint64,
}
_TO_INTEGER: dict[str, Function] = {"n": np.rint, "z": np.trunc, "d": np.floor, "u": np.ceil}


@cache
def function_named(name: str) -> Callable[..., Block]:
    base, rounding = re.fullmatch(r"(.*?)(?:_r([nzdu]))?", name).groups("n")  # type: ignore[union-attr]
    if base.startswith("fast_"):
        base = base.removeprefix("fast_").removesuffix("f")
    if base in _OTHERS:
        return partial(_apply, *_OTHERS[base], "n")
    if base in _FLOATS:
        # The exact result has to show which way it lies from the nearest float64.
        wide = np.float64 if rounding == "n" else np.longdouble
        function = _FLOATS[base]
        return partial(_apply, lambda *xs: function(*(x.astype(wide) for x in xs)), None, rounding)
    source, _, target = base.partition("2")
    if source in _C_TYPES and (dtype := _C_TYPES.get(target)):
        exact = _TO_INTEGER[rounding] if dtype.is_int() else lambda x: x.astype(np.longdouble)
        return partial(_apply, exact, dtype, rounding)
    if dtype := _C_TYPES.get(base.partition("_as_")[2]):
        return lambda x: bitcast(kind_of(dtype, x.shape), x)
    return partial(lacking, f"libdevice's {name}")


def _apply(function: Function, dtype: Any, rounding: str, *args: Any, **kwargs: Any) -> Block:
    given = map(plain, (*args, *kwargs.values()))
    blocks = [value if isinstance(value, Block) else scalar(value) for value in given]
    shape = np.broadcast_shapes(*(block.shape for block in blocks))
    floats = (block.dtype for block in blocks if block.dtype.is_floating())
    kind = kind_of(dtype or next(floats, blocks[0].dtype), shape)
    running.batch.launch.monitor.use_dtype(kind.name)

    def ranked(array: Array) -> Array:
        return array.reshape(len(array), *kind.ones[array.ndim - 1 :], *array.shape[1:])

    blocks = [block.rearranged(block.kind, ranked) for block in blocks]
    exact = function(*map(numbers, blocks))
    data = converted(exact, kind)
    if rounding != "n" and data.dtype.kind == "f":
        towards = {"z": 0, "d": -np.inf, "u": np.inf}[rounding]
        overshot = {"z": abs(data) > abs(exact), "d": data > exact, "u": data < exact}[rounding]
        data = np.where(overshot, np.nextafter(data, data.dtype.type(towards)), data)
    return Block(kind, data, reduce(either, [block.undefined for block in blocks]))
