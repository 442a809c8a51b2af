"""Checks on the arguments of clip_grad_norm and adamw. They come before anything is changed."""

import math
from numbers import Real

import torch
from torch import Tensor

from hwbench import UsageError


def require_settings(step: int = 1, **settings: float) -> None:
    if not isinstance(step, int) or isinstance(step, bool) or step < 1:
        raise UsageError(f"step must be a whole number that counts from 1, not {step!r}")
    for name, value in settings.items():
        end = 1 if name in ("beta1", "beta2") else math.inf
        if not isinstance(value, Real) or not 0 <= value < end:
            raise UsageError(f"{name} must be a number in [0, {end}), not {value!r}")


def require_lists(grads: list[Tensor], **state: list[Tensor]) -> None:
    """Each list of the optimiser's `state` must be float32, and pair up with the gradients."""
    lists = {"grads": grads, **state}
    for name, tensors in lists.items():
        is_list = isinstance(tensors, list) and all(isinstance(t, Tensor) for t in tensors)
        if not is_list or not tensors:
            raise UsageError(f"{name} must be a list of at least one tensor")
        if len(tensors) != len(grads):
            raise UsageError(f"{name} has {len(tensors)} tensors, and grads has {len(grads)}")
        for at, (tensor, grad) in enumerate(zip(tensors, grads, strict=True)):
            if tensor.shape != grad.shape:
                raise UsageError(
                    f"{name}[{at}] has shape {list(tensor.shape)}, "
                    f"and grads[{at}] {list(grad.shape)}"
                )
            if tensor.device != grads[0].device:
                raise UsageError(
                    f"{name}[{at}] is on {tensor.device}, and grads[0] on {grads[0].device}"
                )
            if not tensor.is_floating_point() or (state and tensor.dtype != torch.float32):
                wanted = "float32" if state else "floating-point"
                raise UsageError(f"{name}[{at}] must be {wanted}, not {tensor.dtype}")
    if not torch.compiler.is_compiling():
        everything = [tensor for tensors in lists.values() for tensor in tensors]
        if len(set(map(id, everything))) < len(everything):
            raise UsageError(f"a tensor is given twice in {', '.join(lists)}")
