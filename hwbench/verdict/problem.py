"""One case made concrete: its tensors, its input values, and what the outputs should be."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hwbench.case import Case
from hwbench.device import Device
from hwbench.op import Input, Op, Output
from hwbench.verdict import rounding
from hwbench.verdict.buffers import Placement, place
from hwbench.verdict.inputs import generate, torch_dtype
from hwbench.verdict.rounding import Estimate
from hwbench.verdict.tracked import Tracked

# The output's name, the first row of this piece, and what the piece should hold.
Piece = tuple[str, int, Estimate]

# A kernel sees three draws of input values: 0 and 1 while it is checked, 1 and 2 while it is timed.
_COPIES_HELD = 3
_KEPT_ELEMENTS = 1 << 21
# Three float64 parts for each of the tensors that a reference holds at once.
_WORKSPACE_BYTES_PER_ELEMENT = 24 * 12


def gradient_of(name: str) -> str:
    return f"grad_{name}"


def size_in_bytes(specs: Iterable[Output]) -> int:
    return sum(spec.numel * torch_dtype(spec.dtype).itemsize for spec in specs)


def as_tuple(returned: Any) -> tuple[Any, ...]:
    return tuple(returned) if isinstance(returned, tuple | list) else (returned,)


class Problem:
    def __init__(self, op: Op, case: Case, seed: int, device: Device) -> None:
        self.op, self.case, self.seed, self.device = op, case, seed, device
        self.arguments = op.arguments(case)
        self.outputs = op.outputs(case)
        self.inputs = {n: spec for n, spec in self.arguments.items() if isinstance(spec, Input)}
        self.differentiated: list[str] = []
        self.judged: dict[str, Output] = dict(self.outputs)
        """The outputs, and with `grad=true` the inputs' gradients."""
        if case.parameters.get("grad"):
            self._add_gradients()
        self._values: dict[int, dict[str, Tensor]] = {}
        self._expected: dict[int, list[Piece]] = {}

    def _add_gradients(self) -> None:
        for name, spec in self.inputs.items():
            if torch_dtype(spec.dtype).is_floating_point:
                self.differentiated.append(name)
                self.judged[gradient_of(name)] = spec
        slack = max(spec.slack for spec in self.inputs.values())
        for name, output in self.outputs.items():
            self.inputs[gradient_of(name)] = Input(output.shape, output.dtype, slack=slack)

    def placement(self, name: str) -> Placement:
        if name not in self.inputs:
            return place(self.outputs[name].shape, "contiguous")
        layout = self.case["layout"]
        if layout == "far" and name != next(iter(self.inputs)):
            layout = "contiguous"
        return place(self.inputs[name].shape, layout)

    def bytes_needed(self) -> int:
        """An upper estimate for checking and timing one kernel, made without allocating."""
        buffers = sum(
            self.placement(name).length * torch_dtype(spec.dtype).itemsize
            for name, spec in {**self.outputs, **self.inputs}.items()
        )
        copies = _COPIES_HELD * size_in_bytes([*self.inputs.values(), *self.judged.values()])
        _, rows, per_row, shared = self._chunking()
        tracked = rows * per_row + (shared if self.differentiated else shared // 8)
        return buffers + copies + tracked * _WORKSPACE_BYTES_PER_ELEMENT

    def values(self, draw: int) -> dict[str, Tensor]:
        if draw and self._is_large():
            self._values.pop(0, None)
        if draw not in self._values:
            key, device = f"{self.case.id}/{self.seed}/{draw}", self.device
            self._values[draw] = {
                name: generate(spec, f"{key}/{name}", device.reference_device).to(
                    device.torch_device
                )
                for name, spec in self.inputs.items()
            }
        return self._values[draw]

    def expected(self, draw: int) -> Iterable[Piece]:
        """Small answers are kept for the next kernel. Large ones never exist whole."""
        if self._is_large():
            return self._pieces(draw)
        if draw not in self._expected:
            self._expected[draw] = list(self._pieces(draw))
        return self._expected[draw]

    def _is_large(self) -> bool:
        return sum(spec.numel for spec in self.judged.values()) > _KEPT_ELEMENTS

    def _split_inputs(self) -> list[str]:
        incoming = [gradient_of(name) for name in self.outputs] if self.differentiated else []
        return [*self.op.row_inputs, *incoming] if self.op.row_inputs else []

    def _chunking(self) -> tuple[int, int, int, int]:
        """Rows in all, rows in a chunk, elements in the widest row, and elements shared by all."""
        split = self._split_inputs()
        if not split:
            return 1, 1, max(spec.numel for spec in {**self.inputs, **self.judged}.values()), 0
        total = self.inputs[split[0]].shape[0]
        by_row = [*(self.inputs[name] for name in split), *self.outputs.values()]
        per_row = max(spec.numel for spec in by_row) // total
        shared = sum(spec.numel for name, spec in self.inputs.items() if name not in split)
        # A host wants chunks that fit its cache, and an accelerator chunks that outlast a launch.
        elements = 1 << (18 if self.device.reference_device == "cpu" else 23)
        return total, min(total, max(1, max(elements, shared // 8) // per_row)), per_row, shared

    def _pieces(self, draw: int) -> Iterator[Piece]:
        values, split = self.values(draw), self._split_inputs()
        total, rows, _, _ = self._chunking()
        shared = {name: self._track(name, values[name]) for name in values if name not in split}
        across_rows = [gradient_of(name) for name in self.differentiated if name not in split]
        sums: dict[str, Estimate] = {}
        for first in range(0, total, rows):
            chunk = {name: self._track(name, values[name][first : first + rows]) for name in split}
            for name, estimate in self._evaluate({**shared, **chunk}).items():
                if name in across_rows and rows < total:
                    sums[name] = _added(sums[name], estimate) if name in sums else estimate
                else:
                    yield name, first, estimate
        for name, estimate in sums.items():
            yield name, 0, rounding.stored(estimate, torch_dtype(self.judged[name].dtype))

    def _track(self, name: str, values: Tensor) -> Tensor:
        values = values.to(self.device.reference_device)
        if not values.is_floating_point():
            return values
        estimate = Estimate(values.double())
        if slack := self.inputs[name].slack:
            error = estimate.value.abs() * slack
            estimate = replace(estimate, noise=error.square(), drift=error)
        tracked = Tracked(estimate, torch_dtype(self.case["dtype"]))
        return tracked.requires_grad_(name in self.differentiated)

    def _evaluate(self, tensors: Mapping[str, Tensor]) -> dict[str, Estimate]:
        arguments = {name: tensors.get(name, given) for name, given in self.arguments.items()}
        with torch.enable_grad():
            results = as_tuple(self.op.reference(**arguments))
            if self.differentiated:
                results += torch.autograd.grad(
                    results,
                    [tensors[name] for name in self.differentiated],
                    [tensors[gradient_of(name)] for name in self.outputs],
                )
        estimates = {}
        for (name, spec), result in zip(self.judged.items(), results, strict=True):
            estimate = result.estimate if isinstance(result, Tracked) else Estimate(result.double())
            dtype = torch_dtype(spec.dtype)
            rounded = isinstance(result, Tracked) and spec.dtype == self.case["dtype"]
            if dtype.is_floating_point and not rounded:
                estimate = rounding.stored(estimate, dtype)
            estimates[name] = estimate
        return estimates


def _added(first: Estimate, second: Estimate) -> Estimate:
    return Estimate(
        first.value + second.value,
        rounding.plus(first.noise, second.noise),
        rounding.plus(first.drift, second.drift),
    )
