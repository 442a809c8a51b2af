"""Whether an op can be given tensors of these shapes, according to its reference."""

from collections.abc import Mapping
from typing import Any

import torch

from hwbench.core.dtypes import torch_dtype
from hwbench.core.errors import describe
from hwbench.core.lists import flattened, substituted
from hwbench.core.op import Input, Op
from hwbench.core.parameters import make_case
from hwbench.verify.tensors import named_results


def shape_fault(op: Op, arguments: Mapping[str, Any], outputs: Mapping[str, Any]) -> str | None:
    """None if the shapes go together, or if the reference cannot run without values."""
    default = make_case(op, {})
    if _fault(op, op.arguments(default), op.outputs(default)):
        return None
    return _fault(op, arguments, outputs)


def _fault(op: Op, arguments: Mapping[str, Any], outputs: Mapping[str, Any]) -> str | None:
    inputs = {n: spec for n, spec in flattened(arguments).items() if isinstance(spec, Input)}
    given = ", ".join(f"{name} {list(spec.shape)}" for name, spec in inputs.items())
    tensors = {name: _without_values(spec) for name, spec in inputs.items()}
    try:
        results = named_results(outputs, op.reference(**substituted(arguments, tensors)))
    except Exception as error:
        return f"{op.name}'s reference cannot take {given}: {describe(error)}"
    for name, spec in flattened(outputs).items():
        if (shape := list(results[name].shape)) != list(spec.shape):
            return f"{name} is {list(spec.shape)} here, but {op.name} makes it {shape} from {given}"
    return None


def _without_values(spec: Input) -> torch.Tensor:
    dtype = torch_dtype(spec.dtype)
    dtype = torch.float64 if dtype.is_floating_point else dtype
    return torch.empty(spec.shape, dtype=dtype, device="meta")
