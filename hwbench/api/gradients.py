"""Joins a kernel and its backward kernel for autograd, so that `backend.ops` can train a model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hwbench.core.backward import Backward
from hwbench.core.device import Device
from hwbench.core.lists import flattened, regrouped, substituted, whole_name
from hwbench.core.op import Input, Op, gradient_of
from hwbench.core.parameters import make_case
from hwbench.verify.tensors import as_tuple, named_results


def needs_gradients(arguments: Mapping[str, Any]) -> bool:
    given = flattened(arguments).values()
    return torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in given)


def joined_for_autograd(
    device: Device,
    op: Op,
    kernel: Callable[..., Any],
    backward_kernel: Backward,
    arguments: Mapping[str, Any],
    to_fill: Callable[[dict[str, Any]], dict[str, Any]] | None,
) -> Any:
    """The kernel's outputs. What its backward kernel may take stays on the device until then."""
    inputs = _differentiated(op, arguments)

    class KernelPair(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
            flat = flattened(arguments).items()
            given = substituted(arguments, {n: a.detach() for n, a in flat if torch.is_tensor(a)})
            given |= (empty := to_fill(given) if to_fill else {})
            sent, state = device._send(given), backward_kernel.fresh_state()
            returned = kernel(**sent, **state)
            fetched = device._fetch(given, sent, returned)
            outputs = tuple(empty.values()) if empty else as_tuple(fetched)
            new = {} if empty else dict(zip(op.output_names, as_tuple(returned), strict=True))
            ctx.kept = {**sent, **new, **state}
            # autograd hands out aliases, and so can tell if either has changed in place since.
            results = tuple(output.detach() for output in outputs)
            ctx.save_for_backward(*tensors, *results)
            return results

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor, ...]:
            gradients = {
                gradient_of(name): tensor.new_empty(tensor.shape)
                for name, tensor in zip(inputs, ctx.saved_tensors, strict=False)
            }
            filled = {n: g for n, g in gradients.items() if whole_name(n) in backward_kernel.names}
            rest = regrouped({n: g for n, g in gradients.items() if n not in filled})
            flowing = zip(map(gradient_of, op.output_names), incoming, strict=True)
            given = {**{name: gradient.detach() for name, gradient in flowing}, **regrouped(filled)}
            sent = device._send(given)
            with device.observe():
                returned = device._fetch(given, sent, backward_kernel({**ctx.kept, **sent}))
            return tuple((gradients | (named_results(rest, returned) if rest else {})).values())

    outputs = KernelPair.apply(*inputs.values())
    return outputs[0] if len(outputs) == 1 else outputs


def _differentiated(op: Op, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those that a case with `grad=true` asks the gradients of."""
    specs = flattened(op.arguments(make_case(op, {}))).items()
    fixed = {
        whole_name(n) for n, spec in specs if isinstance(spec, Input) and not spec.differentiated
    }
    return {
        name: given
        for name, given in flattened({name: arguments[name] for name in op.argument_names}).items()
        if torch.is_tensor(given) and given.is_floating_point() and whole_name(name) not in fixed
    }
