"""Rules for sums of products: matrix products and convolutions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hwbench.verify.bounds.operators import RULES, Call, packets
from hwbench.verify.bounds.rounding import UNIT, Estimate, plus, stored
from hwbench.verify.bounds.sums import (
    REPLAYED_SUMS,
    accumulation_error,
    cycled,
    spread_over,
    summed_drift,
)

PRODUCTS = packets("mm bmm convolution convolution_backward")
"""Those that tensor cores run, whose operands a kernel may first have to round."""

# Hopper's FP8 tensor cores keep about 14 bits of a running total. Kernels move that total into
# float32 after at most 128 products.
_FP8_ERROR_PER_PRODUCT = 2.0**-15
_FP8_PRODUCTS = 128


@RULES.register("mm bmm")
def _matrix_product(call: Call) -> Any:
    a, b = call.args[:2]
    if not a.value.numel() or not b.value.numel():
        return Estimate(a.value @ b.value)
    length, side = a.value.shape[-1], math.isqrt(REPLAYED_SUMS)
    rows = a.value.reshape(-1, length)
    columns = b.value.reshape(-1, *b.value.shape[-2:])[0].T
    terms = rows[spread_over(len(rows), side), None] * columns[spread_over(len(columns), side)]
    return _contracted(call, torch.matmul, a, b, terms.reshape(-1, length))


@RULES.register("convolution")
def _convolved(call: Call) -> Any:
    """The bias has been taken out, to be added as a step of its own."""
    image, weight, _, *options = call.args
    transposed, groups = call.named["transposed"], call.named["groups"]
    length = _window_terms(weight.value, transposed, groups)
    return _contracted(
        call,
        lambda x, w: call.func(x, w, None, *options),
        image,
        weight,
        _typical_terms(image, weight, length),
    )


@RULES.register("convolution_backward")
def _convolution_gradients(call: Call) -> Any:
    gradient, image, weight, _, *options, wanted = call.args
    transposed, groups = call.named["transposed"], call.named["groups"]

    def of_image(g: Tensor, w: Tensor) -> Tensor:
        return call.func(g, image.value, w, None, *options, [True, False, False])[0]

    def of_weight(g: Tensor, x: Tensor) -> Tensor:
        return call.func(g, x, weight.value, None, *options, [False, True, False])[1]

    found: list[Estimate | None] = [None, None, None]
    if wanted[0]:
        terms = _typical_terms(
            gradient, weight, _window_terms(weight.value, not transposed, groups)
        )
        found[0] = _contracted(call, of_image, gradient, weight, terms)
    if wanted[1]:
        positions = (image if transposed else gradient).value[:, 0].numel()
        terms = _typical_terms(gradient, image, positions)
        found[1] = _contracted(call, of_weight, gradient, image, terms)
    return tuple(found)


def _window_terms(weight: Tensor, transposed: bool, groups: int) -> int:
    return weight[:, 0].numel() // groups if transposed else weight[0].numel()


def _typical_terms(a: Estimate, b: Estimate, length: int) -> Tensor:
    """Rows of products like those that the sums have."""
    count = math.isqrt(REPLAYED_SUMS) * length
    return (cycled(a.value, count) * cycled(b.value, count)).view(-1, length)


def _contracted(
    call: Call, product: Callable[[Tensor, Tensor], Tensor], a: Estimate, b: Estimate, terms: Tensor
) -> Estimate:
    """For any `product` in which each element is a sum of an element of a times one of b."""
    total = product(a.value, b.value)
    a_squared, b_squared = a.value.square(), b.value.square()
    scale = product(a_squared, b_squared).sqrt_().add_(total.abs())

    relative, length = accumulation_error(terms, call.arithmetic, matmul=True), terms.shape[-1]
    if call.origins:
        # Tensor cores cut each group of products short rather than round it, always towards zero.
        relative += length / 8 * UNIT
    if call.in_fp8:
        relative += min(length, _FP8_PRODUCTS) * _FP8_ERROR_PER_PRODUCT
    drift = scale.mul_(relative)

    noise = plus(
        None if a.noise is None else product(a.noise, b_squared),
        None if b.noise is None else product(a_squared, b.noise),
    )
    if a.drift is not None or b.drift is not None:
        a_size, b_size = a.value.abs(), b.value.abs()
        sizes = product(a_size, b_size)
        if a.drift is not None:
            drifts, squares = product(a.drift, b_size), product(a.drift.square(), b_squared)
            drift += summed_drift(total, sizes, drifts, squares)
        if b.drift is not None:
            drifts, squares = product(a_size, b.drift), product(a_squared, b.drift.square())
            drift += summed_drift(total, sizes, drifts, squares)
    return stored(Estimate(total, noise, drift), call.dtype)
