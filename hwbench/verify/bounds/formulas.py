"""Operations written out in simpler ones, as kernels compute them, where torch's own will not do.

Each step is a point where a kernel may round. A formula may give NotImplemented.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hwbench.verify.bounds.operators import OperatorTable, aten, packets

FORMULAS = OperatorTable()
_Given = Mapping[str, Any]
_MEAN, _SUM = 1, 2


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


@FORMULAS.register("addmm baddbmm addmv")
def _product_and_sum(given: _Given) -> Any:
    added, a, b = list(given.values())[:3]
    product = _times(a @ b, given["alpha"])
    return product + _times(added, given["beta"]) if given["beta"] else product


@FORMULAS.register("mv dot")
def _product_with_vector(given: _Given) -> Any:
    a, b = given.values()
    return torch.mm(a.reshape(-1, len(b)), b[:, None]).view(a.shape[:-1])


@FORMULAS.register("convolution")
def _convolution_and_bias(given: _Given) -> Any:
    if given["bias"] is None:
        return NotImplemented
    result = aten.convolution(**{**given, "bias": None})
    return result + given["bias"].view(-1, *[1] * (result.dim() - 2))


@FORMULAS.register("convolution_backward")
def _convolution_and_bias_gradients(given: _Given) -> Any:
    *wanted, has_bias = given["output_mask"]
    if not has_bias:
        return NotImplemented
    gradient = given["grad_output"]
    others = aten.convolution_backward(**{**given, "output_mask": [*wanted, False]})
    return *others[:2], gradient.sum([0, *range(2, gradient.dim())])


def _gradient_of_mean_loss(operator: Any, given: _Given) -> Any:
    """torch's kernels hold 1/n in the dtype of the loss."""
    if given["reduction"] != _MEAN:
        return NotImplemented
    gradient = given["grad_output"]
    share = gradient * gradient.new_full((), 1 / given["self"].numel())
    return operator(**{**given, "grad_output": share, "reduction": _SUM})


for _operator in packets("mse_loss_backward smooth_l1_loss_backward huber_loss_backward"):
    FORMULAS[_operator] = partial(_gradient_of_mean_loss, _operator)


@FORMULAS.register("index_add")
def _scaled_index_add(given: _Given) -> Any:
    if given["alpha"] == 1:
        return NotImplemented
    return given["self"].index_add(given["dim"], given["index"], given["source"] * given["alpha"])


def _variance(given: _Given) -> Any:
    terms, axes, correction = list(given.values())[:3]
    axes = axes or list(range(terms.dim()))
    count = math.prod(terms.shape[axis] for axis in axes)
    squares = (terms - terms.mean(axes, keepdim=True)).square()
    return squares.sum(axes) / max(count - (1 if correction is None else correction), 0)


FORMULAS[torch.ops.prims.var] = _variance


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, with the intermediates of both eager and fused kernels."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask.to(scores.dtype)
    highest = scores.detach().amax(-1, keepdim=True)
    # torch gives zeros for a row whose every key is masked.
    masked = highest.isneginf()
    powers = (scores - highest.masked_fill(masked, 0)).exp()
    weights = torch.dropout(powers, dropout_p, True)
    # Dividing last gives the gradient the terms that a fused kernel's has, and so their errors.
    return weights @ value / powers.sum(-1, keepdim=True).masked_fill(masked, 1)
