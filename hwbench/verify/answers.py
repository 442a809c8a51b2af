"""Evaluates an op's reference a chunk at a time: what each output should be, and within what."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial
from inspect import signature
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hwbench.core.arithmetic import Arithmetic
from hwbench.core.dtypes import torch_dtype
from hwbench.core.lists import flattened, substituted
from hwbench.core.op import Op, gradient_of
from hwbench.core.phases import Phase, op_code, phase
from hwbench.core.signature import fills_outputs
from hwbench.verify.bounds import rounding
from hwbench.verify.bounds.declared import flushed
from hwbench.verify.bounds.derivation import (
    Operand,
    derive,
    in_plain_float64,
    incoming_gradient,
    require_same_values,
)
from hwbench.verify.bounds.rounding import Estimate
from hwbench.verify.chunks import Chunks
from hwbench.verify.tensors import CaseTensors, named_results, specified

# The output's name, the first row of this piece, and what the piece should hold.
Piece = tuple[str, int, Estimate]

# Three float64 parts for each of the tensors that a reference holds at once.
_WORKSPACE_BYTES_PER_ELEMENT = 24 * 12
# The kinds of case whose tracked values have been held against a plain float64 run, on one chunk.
_CHECKED: WeakKeyDictionary[Op, set[str]] = WeakKeyDictionary()


class Answers:
    def __init__(self, specs: CaseTensors, home: str, arithmetic: Arithmetic) -> None:
        """`home` is the torch device that computes in float64."""
        self.specs, self.op, self.home, self.arithmetic = specs, specs.op, home, arithmetic
        answer = self.op.answer
        named = signature(answer).parameters.keys() if answer else ()
        self._takes_got = "got" in named
        self._declared = {"arithmetic": arithmetic} if "arithmetic" in named else {}
        self.are_many = answer is not None and (self._takes_got or fills_outputs(answer, self.op))
        """Whether several answers are right, so that the op picks the nearest to a kernel's."""
        self.perturbed: set[str] = set()
        """What in the reference has so far been bounded by perturbation."""

    def workspace_bytes(self) -> int:
        chunks = self.chunks
        whole = [name for name in self.specs.inputs if not chunks.is_cut(name)]
        shared = sum(chunks.sizes[name] for name in whole)
        cut = (size for name, size in chunks.sizes.items() if name not in whole)
        only_read = len(whole) < len(self.specs.inputs) and not self.specs.differentiated
        only_read |= self.op.answer is not None
        tracked = max([chunks.intermediate, *cut]) + (shared // 8 if only_read else shared)
        return tracked * _WORKSPACE_BYTES_PER_ELEMENT

    @cached_property
    def chunks(self) -> Chunks:
        op = self.op
        axes = [{**a, **{gradient_of(name): a[name] for name in a}} for a in op.independent_axes]
        intermediate = op.largest_intermediate(self.specs.case) if op.largest_intermediate else 0
        # A host wants chunks that fit its cache, and an accelerator chunks that outlast a launch.
        elements = 1 << (18 if self.home == "cpu" else 24)
        return Chunks({**self.specs.inputs, **self.specs.judged}, axes, intermediate, elements)

    def pieces(
        self, values: Mapping[str, Tensor], got: Mapping[str, Tensor] | None = None
    ) -> Iterator[Piece]:
        # Outputs are judged in whole rows, so chunks that share rows are joined first.
        rows: dict[str, Estimate] = {}
        for name, index, estimate in self._evaluated_chunks(values, got or {}):
            shape = self.specs.judged[name].shape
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

    def plain_outputs(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """In float64 and whole, with no bound and no gradients."""
        function = partial(self._outputs, self._shared_keywords(values))
        inputs = {name: Operand(tensor.to(self.home)) for name, tensor in values.items()}
        with self._reference_code():
            return in_plain_float64(function, inputs)

    def _evaluated_chunks(
        self, values: Mapping[str, Tensor], got: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, tuple[slice, ...], Estimate]]:
        chunks, keywords = self.chunks, self._shared_keywords(values)
        whole = {n: self._operand(n, values[n]) for n in values if not chunks.is_cut(n)}
        sums: dict[tuple[str, str], tuple[int, Estimate]] = {}
        for index in chunks:
            cut = {n: self._operand(n, values[n][index[n]]) for n in values if n not in whole}
            if self.op.answer:
                found = {name: tensor[index[name]] for name, tensor in got.items()}
                tensors = {name: operand.values for name, operand in {**whole, **cut}.items()}
                estimates = self._stated(tensors, keywords, found)
            else:
                estimates = self._derived({**whole, **cut}, keywords)
            for name, estimate in estimates.items():
                key, parts = (name, str(index[name])), 1
                if key in sums:
                    parts, so_far = sums.pop(key)
                    parts, estimate = parts + 1, _added(so_far, estimate)
                if parts < chunks.parts_in(name):
                    sums[key] = parts, estimate
                    continue
                if parts > 1:
                    dtype = torch_dtype(self.specs.judged[name].dtype)
                    estimate = flushed(rounding.stored(estimate, dtype), dtype, self.arithmetic)
                yield name, index[name], estimate

    def _shared_keywords(self, values: Mapping[str, Tensor]) -> Mapping[str, Any]:
        if not self.op.shared_by_chunks:
            return {}
        given = {name: tensor.to(self.home) for name, tensor in values.items()}
        with self._reference_code():
            return self.op.shared_by_chunks(**substituted(self.specs.arguments, given))

    def _operand(self, name: str, values: Tensor) -> Operand:
        differentiated = name in self.specs.differentiated
        return Operand(values.to(self.home), self.specs.inputs[name].slack, differentiated)

    def _derived(
        self, inputs: Mapping[str, Operand], keywords: Mapping[str, Any]
    ) -> dict[str, Estimate]:
        judged, function = self.specs.judged, partial(self._results, keywords)
        checked, kind = _CHECKED.setdefault(self.op, set()), self._kind_of_case()
        dtypes = {name: torch_dtype(spec.dtype) for name, spec in judged.items()}
        tf32 = bool(self.specs.case.parameters.get("tf32"))
        with self._reference_code():
            derived = derive(function, inputs, dtypes, tf32, self.op.sampled_bound, self.arithmetic)
            plain = None if kind in checked else in_plain_float64(function, inputs)
        if plain is not None:
            with phase(Phase.JUDGE):
                require_same_values(derived, plain, inputs)
            checked.add(kind)
        self.perturbed |= derived.perturbed
        return {n: e.map(partial(specified, judged[n])) for n, e in derived.estimates.items()}

    def _kind_of_case(self) -> str:
        """An op with a self-test is checked once for each setting, and any other in every case."""
        case, settings = self.specs.case, ("dtype", "grad", *self.op.options)
        return str([case.parameters.get(name) for name in settings]) if self.op.mutants else case.id

    def _results(
        self, keywords: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The reference's outputs, and their gradients if the case has them."""
        specs, results = self.specs, self._outputs(keywords, tensors)
        for name, result in results.items():
            if not isinstance(result, Tensor):
                raise TypeError(f"{name} is {type(result).__name__}, not a tensor")
        if specs.differentiated:
            flowing = {name: result for name, result in results.items() if result.requires_grad}
            gradients = torch.autograd.grad(
                list(flowing.values()),
                [tensors[name] for name in specs.differentiated],
                [incoming_gradient(tensors[gradient_of(n)], out) for n, out in flowing.items()],
                materialize_grads=True,
            )
            results.update(zip(map(gradient_of, specs.differentiated), gradients, strict=True))
        return results

    def _outputs(
        self, keywords: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        """An output that is named like an input may be returned, or be that input, changed."""
        returned = self.op.reference(**substituted(self.specs.arguments, tensors), **keywords)
        listed = self.specs.listed_outputs
        in_place = {name: tensors[name] for name in self.specs.outputs if name in tensors}
        changed = {name: tensor for name, tensor in in_place.items() if tensor._version}
        others = {n: spec for n, spec in listed.items() if flattened({n: spec}).keys() - in_place}
        if in_place and not others and (changed or returned is None):
            return in_place
        if in_place:
            with suppress(ValueError):
                return {**named_results(others, returned), **in_place}
        try:
            return {**named_results(listed, returned), **changed}
        except ValueError as what:
            raise ValueError(f"it returned {what}, expected {', '.join(listed)}") from None

    def _stated(
        self, tensors: Mapping[str, Tensor], keywords: Mapping[str, Any], got: Mapping[str, Tensor]
    ) -> dict[str, Estimate]:
        """The answer and the bound of an op that works them out itself."""
        assert self.op.answer
        arguments = {**self._declared, **substituted(self.specs.arguments, tensors)}
        if self.are_many:
            found = {name: got[name].to(self.home) if got else None for name in self.specs.outputs}
            outputs = substituted(self.specs.listed_outputs, found)
            seen = {"got": outputs if got else None} if self._takes_got else outputs
            arguments = {**seen, **arguments}
        estimates = {}
        with self._reference_code(judges=bool(got) and self.are_many):
            answers = self.op.answer(**arguments, **keywords)
            for name, spec in self.specs.judged.items():
                value, bound = answers[name]
                value = rounding.comparable(value)
                # NaN and infinity have no neighbourhood: they have to match, but not in every bit.
                drift = torch.zeros_like(value, dtype=torch.float64).add(bound)
                drift.nan_to_num_(*[rounding.FLUSHED] * 2)
                estimates[name] = Estimate(value, None, drift, True).map(partial(specified, spec))
        return estimates

    def _reference_code(self, judges: bool = False) -> AbstractContextManager[None]:
        what = "reference or its gradient" if self.specs.differentiated else "reference"
        return op_code(Phase.JUDGE, f"{self.op.name}'s {what}", judges)


def _added(first: Estimate, second: Estimate) -> Estimate:
    return Estimate(
        first.value + second.value,
        rounding.plus(first.noise, second.noise),
        rounding.plus(first.drift, second.drift),
    )
