"""Each op as a careful PyTorch user would write it. These are the baseline for speed-ups."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hwbench import Device
from hwbench_portable.autograd import differentiable, differentiable_product
from hwbench_portable.operands import MOST_BATCHES, aligned

_ELSEWHERE = {
    "swin_stage": "image",
    **dict.fromkeys(["clip_grad_norm", "adamw"], "training"),
    **dict.fromkeys(["argmax", "sample"], "decoding"),
    **dict.fromkeys(["add_rms_norm", "append_kv", "paged_attention"], "serving"),
    **dict.fromkeys(["dequantize", "quantize_q8_1", "quant_matvec", "expert_grouped"], "quantised"),
    **dict.fromkeys(["quantize_fp8", "scaled_matmul", "w4a16_matmul"], "low_precision"),
    **dict.fromkeys(["route", "moe"], "experts"),
}
# torch.compile cannot trace a change of torch's flags, so these get theirs from outside.
_WITH_PRODUCTS = ("scaled_matmul", "w4a16_matmul", "moe")
_LONGEST_STRIDE = 1 << 24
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
        x = functional.rms_norm(x, x.shape[-1:], wide, eps)
    if bias is not None:
        x = x + bias.float()
    return x * (1.702 * x).sigmoid()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    # cuBLAS has been seen to make an illegal access with rows 2^30 elements apart.
    a, b = (x.contiguous() if max(x.stride()) > _LONGEST_STRIDE else x for x in (a, b))
    with _full_precision():
        return a @ b


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    return functional.embedding(ids, table)


def _trainable_embedding(device: Device, table: Tensor, ids: Tensor) -> Tensor:
    """torch's own backward pass adds up the rows of a repeated id in the table's dtype."""

    def backward(dy: Tensor, ids: Tensor) -> tuple[Tensor, None]:
        rows, positions = ids.unique(return_inverse=True)
        sums = torch.ops.aten.embedding_dense_backward(dy.float(), positions, len(rows), -1, False)
        return dy.new_zeros(table.shape).index_copy_(0, rows, sums.to(dy.dtype)), None

    return differentiable(device, lambda t, ids: (embedding(t, ids), ids), backward, table, ids)


def rope(x: Tensor, theta: float) -> Tensor:
    _, seq, _, width = x.shape
    positions, pairs = (torch.arange(n, device=x.device).float() for n in (seq, width // 2))
    angles = positions[:, None, None] * theta ** (pairs * (-2 / width))
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    u, v = x.chunk(2, -1)
    return torch.cat([u * cos - v * sin, v * cos + u * sin], -1)


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    if k.shape != v.shape:
        # torch's fused kernel for the CPU does not compare them.
        raise ValueError(f"k and v must have one shape, not {list(k.shape)} and {list(v.shape)}")
    if not q.numel():
        # The fused kernels refuse an empty batch. The sums give k and v their gradients.
        return q + k.sum() + v.sum()
    if len(q) > MOST_BATCHES:
        parts = zip(*(x.split(MOST_BATCHES) for x in (q, k, v)), strict=True)
        return torch.cat([attention(q, k, v, causal) for q, k, v in parts])
    compiling = torch.compiler.is_compiling()
    q, k, v = ((x if compiling else aligned(x)).transpose(1, 2) for x in (q, k, v))
    o = functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    if o.requires_grad and not compiling:
        o.register_hook(lambda do: aligned(do.transpose(1, 2)).transpose(1, 2))
    return o.transpose(1, 2)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), targets)


def eager(op: str, device: Device) -> Callable[..., Any]:
    if op == "matmul":
        # Autograd's own backward pass would run under torch's global flags.
        return partial(differentiable_product, device, matmul)
    if op in _WITH_PRODUCTS:
        return _full_precision()(_function(op))
    return partial(_trainable_embedding, device) if op == "embedding" else _function(op)


def _function(op: str) -> Callable[..., Any]:
    if op in _ELSEWHERE:
        return getattr(import_module(f"{__name__}.{_ELSEWHERE[op]}"), op)
    return globals()[op]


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

    if op == "expert_grouped":
        raise NotImplementedError("its loop follows counts on the device, so it is not one graph")
    # Past its limit of shapes, torch.compile would quietly run eagerly under the compiled name.
    torch._dynamo.config.cache_size_limit = 1 << 20
    torch._dynamo.config.accumulated_cache_size_limit = 1 << 20
    if op == "matmul":
        product = torch.compile(lambda a, b: a @ b, fullgraph=True, dynamic=False)
        return _full_precision()(lambda a, b: product(a, b))
    function = torch.compile(_function(op), fullgraph=True, dynamic=False)
    return _full_precision()(function) if op in _WITH_PRODUCTS else function
