"""Each op as a careful PyTorch user would write it. These are the baseline for speed-ups."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_FULL_PRECISION: dict[str, object] = {
    "allow_fp16_reduced_precision_reduction": False,
    "allow_bf16_reduced_precision_reduction": False,
    # torch 2.9 renamed this flag, and may refuse to read the old one.
    **({"fp32_precision": "ieee"} if torch.__version__ >= "2.9" else {"allow_tf32": False}),
}


def sum_lstm(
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
) -> tuple[Tensor, Tensor]:
    # In float32, because the squares of float16 values overflow.
    f, i, o, g = torch.add(states.float(), z4, alpha=alpha).chunk(4, -1)
    c = torch.addcmul(prev_cell * f.sigmoid(), _activated(g, w_cell, b_cell, eps_cell), i.sigmoid())
    h = _activated(c, w_state, b_state, eps_state) * o.sigmoid()
    return h.to(states.dtype), c.to(states.dtype)


def _activated(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if torch.compiler.is_compiling():
        # Each gets the form that is faster for it: the compiler fuses this one better.
        x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        x = x if weight is None else x * weight
    else:
        wide = None if weight is None else weight.float()
        x = torch.nn.functional.rms_norm(x, x.shape[-1:], wide, eps)
    if bias is not None:
        x = x + bias.float()
    return x * (1.702 * x).sigmoid()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    with _full_precision():
        return a @ b


@contextmanager
def _full_precision() -> Iterator[None]:
    """torch's global flags may allow TF32, and by default allow partial sums in half precision."""
    flags = torch.backends.cuda.matmul
    before = {name: getattr(flags, name) for name in _FULL_PRECISION}
    for name, value in _FULL_PRECISION.items():
        setattr(flags, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(flags, name, value)


def compiled(op: str) -> Callable[..., Any]:
    import torch._dynamo

    # Past its limit of shapes, torch.compile would quietly run eagerly under the compiled name.
    torch._dynamo.config.cache_size_limit = 1 << 20
    torch._dynamo.config.accumulated_cache_size_limit = 1 << 20
    if op == "matmul":
        product = torch.compile(lambda a, b: a @ b, fullgraph=True, dynamic=False)
        return _full_precision()(lambda a, b: product(a, b))
    return torch.compile(globals()[op], fullgraph=True, dynamic=False)
