"""One case made concrete: its tensors, its input values, and what the outputs should be."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from hwbench.case import Case
from hwbench.device import Device
from hwbench.errors import BrokenReference, KernelFault, Unavailable, UsageError, describe
from hwbench.kernels import fills_outputs
from hwbench.lists import flattened, substituted, whole_name
from hwbench.op import Input, Op, Output, gradient_of
from hwbench.verdict import rounding
from hwbench.verdict.buffers import Placement, place
from hwbench.verdict.chunks import Chunks
from hwbench.verdict.inputs import generate, torch_dtype
from hwbench.verdict.rounding import Estimate
from hwbench.verdict.tracked import Tracked

# The output's name, the first row of this piece, and what the piece should hold.
Piece = tuple[str, int, Estimate]

# A kernel sees three draws of input values: 0 and 1 while it is checked, 1 and 2 while it is timed.
_COPIES_HELD = 3
_KEPT_ELEMENTS = 1 << 21
# An accelerator also keeps answers that take under 1% of its free memory, at 24 bytes an element.
_FREE_BYTES_PER_KEPT_ELEMENT = 2400
# Three float64 parts for each of the tensors that a reference holds at once.
_WORKSPACE_BYTES_PER_ELEMENT = 24 * 12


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


class Problem:
    def __init__(self, op: Op, case: Case, seed: int, device: Device) -> None:
        self.op, self.case, self.seed, self.device = op, case, seed, device
        self.arguments = op.arguments(case)
        self.listed_outputs = op.outputs(case)
        """As the op states them. `outputs` and `inputs` have an entry for each item of a list."""
        self.outputs: dict[str, Output] = flattened(self.listed_outputs)
        self.inputs = {n: a for n, a in flattened(self.arguments).items() if isinstance(a, Input)}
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
        layout, only = self.case["layout"], self.case["only"]
        if layout == "far" and only == "all":
            only = next(iter(self.inputs))
        chosen = only in ("all", name, whole_name(name))
        return place(self.inputs[name].shape, layout if chosen else "contiguous")

    def bytes_needed(self) -> int:
        """An upper estimate for checking and timing one kernel, made without allocating."""
        buffers = sum(
            self.placement(name).length * torch_dtype(spec.dtype).itemsize
            for name, spec in {**self.outputs, **self.inputs}.items()
        )
        copies = _COPIES_HELD * size_in_bytes([*self.inputs.values(), *self.judged.values()])
        chunks = self._chunks
        whole = [name for name in self.inputs if not chunks.is_cut(name)]
        shared = sum(chunks.sizes[name] for name in whole)
        cut = (size for name, size in chunks.sizes.items() if name not in whole)
        only_read = len(whole) < len(self.inputs) and not self.differentiated
        only_read |= self.op.answer is not None
        tracked = max([chunks.intermediate, *cut]) + (shared // 8 if only_read else shared)
        return buffers + copies + tracked * _WORKSPACE_BYTES_PER_ELEMENT

    def values(self, draw: int) -> dict[str, Tensor]:
        if draw and self._is_large:
            self._values.pop(0, None)
        if draw not in self._values:
            key, device = f"{self.case.id}/{self.seed}/{draw}", self.device
            values = self._from_file(draw) if self.op.from_gguf and self.case["gguf"] else {}
            for name, spec in self.inputs.items():
                if name not in values:
                    made = generate(spec, f"{key}/{name}", device.reference_device)
                    values[name] = made.to(device.torch_device)
            self._values[draw] = values
        return self._values[draw]

    def _from_file(self, draw: int) -> dict[str, Tensor]:
        from hwbench.real_weights import stored_tensor

        name, spec = next(iter(self.inputs.items()))
        try:
            data = stored_tensor(self.case.parameters).read(spec.numel)
        except UsageError as error:
            # It has changed since the run was planned, or this is another machine.
            raise Unavailable(str(error)) from None
        # Each draw moves the rows on by one, so that an answer left from the last call is wrong.
        return {
            name: torch.from_numpy(data).view(spec.shape).roll(draw, 0).to(self.device.torch_device)
        }

    def expected(self, draw: int, got: Mapping[str, Tensor] | None = None) -> Iterable[Piece]:
        """Small answers are kept for the next kernel. Large ones never exist whole.

        Where several answers are right, it is the one nearest to `got`, a kernel's outputs.
        """
        if self._has_many_answers:
            return self._pieces(draw, got)
        if self._is_large:
            return self._pieces(draw)
        if draw not in self._expected:
            self._expected[draw] = list(self._pieces(draw))
        return self._expected[draw]

    @cached_property
    def _has_many_answers(self) -> bool:
        return self.op.answer is not None and fills_outputs(self.op.answer, self.op)

    @cached_property
    def _is_large(self) -> bool:
        elements = sum(spec.numel for spec in self.judged.values())
        return elements > _KEPT_ELEMENTS and (
            self.device.reference_device == "cpu"
            or elements * _FREE_BYTES_PER_KEPT_ELEMENT > self.device.free_bytes()
        )

    @cached_property
    def _chunks(self) -> Chunks:
        op = self.op
        axes = [{**a, **{gradient_of(name): a[name] for name in a}} for a in op.independent_axes]
        intermediate = op.largest_intermediate(self.case) if op.largest_intermediate else 0
        # A host wants chunks that fit its cache, and an accelerator chunks that outlast a launch.
        elements = 1 << (18 if self.device.reference_device == "cpu" else 24)
        return Chunks({**self.inputs, **self.judged}, axes, intermediate, elements)

    def _pieces(self, draw: int, got: Mapping[str, Tensor] | None = None) -> Iterator[Piece]:
        # Outputs are judged in whole rows, so chunks that share rows are joined first.
        rows: dict[str, Estimate] = {}
        for name, index, estimate in self._evaluated_chunks(draw, got or {}):
            shape = self.judged[name].shape
            if estimate.value.shape[1:] == shape[1:]:
                yield name, index[0].start if index else 0, estimate
                continue
            if name not in rows:
                size = (len(estimate.value), *shape[1:])
                value, noise, drift = (estimate.value.new_empty(size) for _ in range(3))
                rows[name] = Estimate(value, noise, drift, estimate.bitwise)
            joined = (rows[name].value, *rows[name].errors())
            for whole, part in zip(joined, (estimate.value, *estimate.errors()), strict=True):
                whole[(slice(None), *index[1:])] = part
            if all(part.stop == size for part, size in zip(index[1:], shape[1:], strict=True)):
                complete = rows.pop(name)
                step = max(1, estimate.value.numel() // joined[0][0].numel())
                for first in range(0, len(joined[0]), step):
                    piece = complete.map(itemgetter(slice(first, first + step)))
                    yield name, index[0].start + first, piece

    def _evaluated_chunks(
        self, draw: int, got: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, tuple[slice, ...], Estimate]]:
        values, chunks = self.values(draw), self._chunks
        keywords: Mapping[str, Any] = {}
        if self.op.shared_by_chunks:
            home = self.device.reference_device
            given = substituted(
                self.arguments, {n: tensor.to(home) for n, tensor in values.items()}
            )
            keywords = self.op.shared_by_chunks(**given)
        whole = {n: self._track(n, values[n]) for n in values if not chunks.is_cut(n)}
        sums: dict[tuple[str, str], tuple[int, Estimate]] = {}
        for index in chunks:
            cut = {n: self._track(n, values[n][index[n]]) for n in values if n not in whole}
            if self.op.answer:
                found = {name: tensor[index[name]] for name, tensor in got.items()}
                estimates = self._stated({**whole, **cut}, keywords, found)
            else:
                estimates = self._evaluate({**whole, **cut}, keywords)
            for name, estimate in estimates.items():
                key, parts = (name, str(index[name])), 1
                if key in sums:
                    parts, so_far = sums.pop(key)
                    parts, estimate = parts + 1, _added(so_far, estimate)
                if parts < chunks.parts_in(name):
                    sums[key] = parts, estimate
                    continue
                if parts > 1:
                    estimate = rounding.stored(estimate, torch_dtype(self.judged[name].dtype))
                yield name, index[name], estimate

    def _track(self, name: str, values: Tensor) -> Tensor:
        values = values.to(self.device.reference_device)
        if self.op.answer or not values.is_floating_point():
            return values
        estimate = Estimate(values.double())
        if slack := self.inputs[name].slack:
            error = estimate.value.abs() * slack
            estimate = replace(estimate, noise=error.square(), drift=error)
        tracked = Tracked(estimate, torch_dtype(self.case["dtype"]))
        return tracked.requires_grad_(name in self.differentiated)

    def _evaluate(
        self, tensors: Mapping[str, Tensor], keywords: Mapping[str, Any]
    ) -> dict[str, Estimate]:
        arguments = substituted(self.arguments, tensors)
        with torch.enable_grad(), self._blamed_on_the_op():
            returned = self.op.reference(**arguments, **keywords)
            results = tuple(named_results(self.listed_outputs, returned).values())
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
            estimates[name] = estimate.map(partial(specified, spec))
        return estimates

    def _stated(
        self, tensors: Mapping[str, Tensor], keywords: Mapping[str, Any], got: Mapping[str, Tensor]
    ) -> dict[str, Estimate]:
        """The answer and the bound of an op that works them out itself."""
        assert self.op.answer
        arguments = substituted(self.arguments, tensors)
        if self._has_many_answers:
            home = self.device.reference_device
            found = {name: got[name].to(home) if got else None for name in self.outputs}
            arguments = {**substituted(self.listed_outputs, found), **arguments}
        estimates = {}
        with self._blamed_on_the_op():
            answers = self.op.answer(**arguments, **keywords)
            for name, spec in self.judged.items():
                value, bound = answers[name]
                value = value.double()
                # NaN and infinity have no neighbourhood: they have to match, but not in every bit.
                drift = (torch.zeros_like(value) + bound).nan_to_num_(*[rounding.FLUSHED] * 2)
                estimates[name] = Estimate(value, None, drift, True).map(partial(specified, spec))
        return estimates

    @contextmanager
    def _blamed_on_the_op(self) -> Iterator[None]:
        try:
            yield
        except KernelFault:
            # An `answer` that has seen the kernel's outputs.
            raise
        except Exception as error:
            what = "reference or its gradient" if self.differentiated else "reference"
            raise BrokenReference(
                f"{self.op.name}'s {what} failed, not the kernel: {describe(error)}"
            ) from error


def _added(first: Estimate, second: Estimate) -> Estimate:
    return Estimate(
        first.value + second.value,
        rounding.plus(first.noise, second.noise),
        rounding.plus(first.drift, second.drift),
    )
