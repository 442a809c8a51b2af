"""Derives a formula's bound on given tensors, and judges kernels by it."""

import torch

from hwbench.verify.bounds.derivation import Operand, derive, in_plain_float64, require_same_values
from hwbench.verify.compare import Mismatch, judge


def drawn(shapes, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def in_float32(formula):
    """The kernel that rounds only its outputs."""

    def kernel(*tensors):
        outputs = as_tuple(formula(*(tensor.float() for tensor in tensors)))
        return tuple(y.to(tensors[0].dtype) if y.is_floating_point() else y for y in outputs)

    return kernel


def as_tuple(returned):
    return tuple(returned) if isinstance(returned, tuple) else (returned,)


class Bound:
    """Of the formula's outputs and, with `grad`, of the first one's gradients."""

    def __init__(self, formula, tensors, grad=False, tf32=False, sampled=False, like=None):
        self.tensors, self.incoming = tensors, None
        outputs = self.outputs_of(like or formula)
        if grad:
            (self.incoming,) = drawn([outputs["y0"].shape], outputs["y0"].dtype, seed=99)
            outputs = self.outputs_of(like or formula)
        operands = {str(at): Operand(tensor, 0, grad) for at, tensor in enumerate(tensors)}

        def run(given):
            return self._results(formula, list(given.values()))

        self.derived = derive(
            run, operands, {name: y.dtype for name, y in outputs.items()}, tf32, sampled
        )
        require_same_values(self.derived, in_plain_float64(run, operands), operands)

    def _results(self, function, tensors):
        results = as_tuple(function(*tensors))
        if self.incoming is not None:
            gradients = torch.autograd.grad(results[0], tensors, self.incoming)
            results += gradients
        return {f"y{at}": result for at, result in enumerate(results)}

    def outputs_of(self, kernel):
        grad = self.incoming is not None
        return self._results(kernel, [t.clone().requires_grad_(grad) for t in self.tensors])

    def complaint(self, outputs):
        """Empty if they pass."""
        try:
            judge(outputs, [(name, 0, self.derived.estimates[name]) for name in outputs], None)
        except Mismatch as mismatch:
            return str(mismatch)
        return ""

    def against(self, kernel):
        return self.complaint(self.outputs_of(kernel))
