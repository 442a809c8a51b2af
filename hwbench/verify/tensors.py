"""The tensors of one case: their names, shapes and dtypes, and where they lie in memory."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hwbench.core.case import Case
from hwbench.core.dtypes import FLOAT_DTYPES, torch_dtype
from hwbench.core.lists import flattened, whole_name
from hwbench.core.op import Input, Op, Output, gradient_of
from hwbench.core.phases import Phase, op_code
from hwbench.verify.buffers import Layout, place
from hwbench.verify.specials import as_incoming, with_special

_FEW, _VERY_MANY = 8, 1 << 14


def size_in_bytes(specs: Iterable[Output]) -> int:
    return sum(spec.numel * torch_dtype(spec.dtype).itemsize for spec in specs)


def as_tuple(returned: Any) -> tuple[Any, ...]:
    return tuple(returned) if isinstance(returned, tuple | list) else (returned,)


def named_results(specs: Mapping[str, Any], returned: Any) -> dict[str, Any]:
    """What a function returned for these outputs. Raises `ValueError` if the counts differ."""
    one_list = len(specs) == 1 and isinstance(next(iter(specs.values())), list)
    results = (returned,) if one_list else as_tuple(returned)
    if returned is None or len(results) != len(specs):
        raise ValueError("None" if returned is None else f"{len(results)} values")
    named = {}
    for (name, spec), result in zip(specs.items(), results, strict=True):
        if not isinstance(spec, list):
            named[name] = result
        elif len(items := as_tuple(result)) == len(spec):
            named.update(flattened({name: list(items)}))
        else:
            raise ValueError(f"{len(items)} values for the list of {len(spec)}")
    return named


def specified(spec: Output, tensor: Tensor) -> Tensor:
    """With zeros where the op leaves the values open."""
    if not spec.unspecified:
        return tensor
    return tensor.index_fill(-1, torch.tensor(spec.unspecified, device=tensor.device), 0)


class CaseTensors:
    def __init__(self, op: Op, case: Case) -> None:
        self.op, self.case = op, case
        with op_code(Phase.INPUTS, f"{op.name}'s input maker"):
            self.arguments, listed = op.arguments(op.as_called(case)), op.outputs(case)
        self.listed_outputs = listed
        """As the op states them. `outputs` and `inputs` have an entry for each item of a list."""
        self.outputs: dict[str, Output] = flattened(self.listed_outputs)
        self.inputs = {n: a for n, a in flattened(self.arguments).items() if isinstance(a, Input)}
        self.special = op.common(case, "special")
        self.is_empty = op.is_empty(case)
        if self.special:
            self._make_special(self.special)
        self.differentiated: list[str] = []
        self.judged: dict[str, Output] = dict(self.outputs)
        """The outputs, and with `grad=true` the inputs' gradients."""
        if case.parameters.get("grad"):
            self._add_gradients()

    def _make_special(self, special: str) -> None:
        chosen = self.op.made_special(self.case)
        for name, spec in self.inputs.items():
            if whole_name(name) in chosen:
                self.inputs[name] = with_special(spec, special, self.case["dtype"])

    def _add_gradients(self) -> None:
        for name, spec in self.inputs.items():
            if torch_dtype(spec.dtype).is_floating_point and spec.differentiated:
                self.differentiated.append(name)
                self.judged[gradient_of(name)] = spec
        slack = max(spec.slack for spec in self.inputs.values())
        incoming, dtype = self.op.common(self.case, "incoming"), self.case["dtype"]
        for name, output in self.outputs.items():
            if not torch_dtype(output.dtype).is_floating_point:
                continue
            spec = Input(output.shape, output.dtype, slack=slack)
            if self.special and gradient_of(name) in self.op.made_special(self.case):
                spec = with_special(spec, self.special, dtype)
            self.inputs[gradient_of(name)] = as_incoming(spec, incoming, self.special, dtype)

    @cached_property
    def errors_cancel(self) -> bool:
        """Not where a few values meet very many: a gain of 1.001 rounds them all one way."""
        floats = (s for s in self.inputs.values() if s.dtype in FLOAT_DTYPES and s.shape)
        fewest = min((spec.numel for spec in floats), default=0)
        return not 0 < fewest <= _FEW or all(s.numel < _VERY_MANY for s in self.outputs.values())

    def placement(self, name: str) -> Layout:
        if name not in self.inputs:
            return place(self.judged[name].shape, "contiguous")
        incoming = self.op.common(self.case, "incoming")
        if incoming in ("expanded", "same_rows") and whole_name(name) not in self.arguments:
            return place(self.inputs[name].shape, incoming)
        layout, only = self.case["layout"], self.case["only"]
        if layout == "far" and only == "all":
            only = next(iter(self.inputs))
        chosen = only in ("all", name, whole_name(name))
        spec, layout = self.inputs[name], layout if chosen else "contiguous"
        return place(spec.shape, layout, spec.strides if layout == "contiguous" else None)
