"""Fills in all that an `Op` states, from a user's function."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from hwbench.core.case import Case
from hwbench.core.dtypes import DTYPES, FLOAT_DTYPES, torch_dtype
from hwbench.core.errors import UsageError
from hwbench.core.lists import flattened, substituted, whole_name
from hwbench.core.op import LAYOUTS, MADE, Input, Option, Output
from hwbench.plan.user_ops import edges, values
from hwbench.plan.user_ops.calling import (
    PARAMETERS,
    AdaptedKernel,
    BuiltKernel,
    Function,
    named_outputs,
    returned_values,
    tensors_in,
)
from hwbench.plan.user_ops.devices import OnDevice
from hwbench.plan.user_ops.function import Parameters, Refused, UserFunction, new_and_changed
from hwbench.plan.user_ops.op import HOST_PARAMETERS, UserOp
from hwbench.plan.user_ops.samples import Samples, elements_in
from hwbench.plan.user_ops.traits import probe


def derive_op(function: UserFunction) -> UserOp:
    """Raises `UsageError` if the function cannot be a reference."""
    if taken := [
        name for name in HOST_PARAMETERS if name in {**function.sizes, **function.options}
    ]:
        raise UsageError(f"{function.name}: hwbench has its own parameter {taken[0]}: rename yours")
    try:
        return _Deriver(function).op()
    except Refused as refusal:
        raise UsageError(f"{function.name} cannot be checked: {refusal}{function.hint}") from None


class _Deriver:
    def __init__(self, function: UserFunction) -> None:
        self.function, self.samples = function, Samples(function)
        self.traits = probe(self.samples)
        self.usual = self.samples.of({})
        self.inputs = _inputs_in(self.usual.arguments)

    def op(self) -> UserOp:
        function = self.function
        edge_sizes = _Lazy(partial(edges.edge_sizes, self.samples))
        suites = {
            "smoke": self._smoke,
            "edge": lambda: edges.option_cases(
                self.samples, {n: s[0] for n, s in edge_sizes.items()}
            ),
        }
        return UserOp(
            name=function.name,
            summary=function.summary,
            sizes=function.sizes,
            options=self._options(),
            arguments=self._arguments,
            outputs=lambda case: self.samples.of(case.parameters).outputs,
            reference=self._reference,
            shared_by_chunks=self._built if function.is_built else None,
            differentiable=bool(self.traits.differentiated),
            sampled_bound=True,
            largest_intermediate=self._largest,
            flops=self._flops,
            matrix_dtype=self._matrix_dtype if self._has_products() else None,
            suites=_Suites(suites),
            edge_sizes=edge_sizes,
            empty_sizes=() if function.is_benchmark else None,
            mutants=(),
            variants=(),
            invalid=self._invalid,
            samples=self.samples,
            draw=self._draw,
            adapted=lambda kernel, device: function.adapted(kernel, self.usual, device),
            baseline=self._baseline,
            least_traffic=self._least_traffic,
        )

    def _options(self) -> dict[str, Option]:
        dtypes = [spec.dtype for spec in self.inputs.values()]
        floats = [dtype for dtype in dtypes if "float" in dtype]
        first, sizes = next(iter(self.inputs.values())), list(self.function.sizes.values())
        # The edge suite puts three rows far apart, by setting the first size.
        has_rows = len(first.shape) > 1 and sizes[:1] == [first.shape[0]]
        return {
            "dtype": ((floats or dtypes)[0],),
            **self.function.options,
            "values": values.CHOICES if self._varies() else (MADE,),
            "layout": tuple(layout for layout in LAYOUTS if has_rows or layout != "far"),
        }

    def _varies(self) -> bool:
        return any(spec.dtype in (*FLOAT_DTYPES, "float64") for spec in self.inputs.values())

    def _smoke(self) -> list[dict[str, Any]]:
        stated = self.function.stated_cases()
        if self.function.is_benchmark and self._varies():
            # Their inputs are often all positive, where ReLU is the identity.
            with suppress(Refused):
                self.samples.require_taken(stated[0], "signed")
                return [*stated, {**stated[0], "values": "signed"}]
        return stated + [{**stated[0], "grad": True}] * bool(self.traits.differentiated)

    def _invalid(self, case: Case) -> str | None:
        try:
            self.samples.require_taken(case.parameters, case["values"])
        except Refused as refusal:
            return str(refusal)
        return None

    def _arguments(self, case: Case) -> dict[str, Any]:
        sample = self.samples.of(case.parameters)
        specs = {
            name: replace(
                spec,
                domain=self.traits.domains.get(whole_name(name), "fixed"),
                differentiated=whole_name(name) in self.traits.differentiated,
            )
            for name, spec in _inputs_in(sample.arguments).items()
        }
        own = tuple(self.samples.own(case.parameters).items())
        arguments = substituted(sample.arguments, specs)
        return {**arguments, PARAMETERS: own} if self.function.is_built else arguments

    def _draw(self, case: Case, seed: int, device: str) -> dict[str, Tensor]:
        draw = partial(self.samples.draw, case.parameters, case["values"], seed)
        if device != "cpu":
            # Such code as takes a generator of its own works on the host alone.
            with suppress(Refused):
                return draw(device, self.traits.repeats)
        return draw("cpu", self.traits.repeats)

    def _built(self, /, **arguments: Any) -> dict[str, Function]:
        """Outside the error tracker, which would refuse to draw the weights."""
        return {"_built": self._function_for(arguments, _device_of(arguments))}

    def _reference(self, /, _built: Function | None = None, **arguments: Any) -> Any:
        device, convention = _device_of(arguments), self.usual.convention
        reference = _built or self._function_for(arguments, device)
        with self.function.scope(), torch.enable_grad(), OnDevice(device):
            returned = convention.call(reference, arguments)
        changed = [tensor for tensor in tensors_in(arguments).values() if tensor._version]
        new = [v for v in returned_values(returned) if not any(v is own for own in changed)]
        if isinstance(returned, Mapping):
            new = list(named_outputs(returned, arguments, changed).values())
        return new[0] if len(new) == 1 else tuple(new) or None

    def _function_for(self, arguments: Parameters, device: str) -> Function:
        with self.function.scope():
            return self.function.reference(dict(arguments.get(PARAMETERS, ())), device)

    def _baseline(self, device: str) -> AdaptedKernel:
        def build(parameters: Parameters) -> Function:
            reference = self.function.reference(parameters, device)
            # A mode costs time in each call, so it is there only if the reference needs it.
            if (self.usual.named_devices or self.traits.named_devices) <= {
                device.partition(":")[0]
            }:
                return reference
            return partial(OnDevice(device).call, reference)

        return BuiltKernel(build, self.usual.convention, *new_and_changed(self.usual))

    def _largest(self, case: Case) -> int:
        sample = self.samples.of(case.parameters)
        return sample.work.largest_tensor + elements_in(sample.weights)

    def _flops(self, case: Case) -> int:
        differentiated = self.traits.differentiated if case.parameters.get("grad") else ()
        work = self.samples.work(case.parameters, differentiated)
        return work.matrix_flops - work.masked_flops or work.other_flops

    def _least_traffic(self, case: Case) -> tuple[int, int]:
        sample, work = self.samples.of(case.parameters), self.samples.work(case.parameters)
        inputs = _inputs_in(sample.arguments)
        outputs = flattened(sample.outputs)
        read = _bytes({**inputs, **sample.weights}, work.elements_read)
        written = _bytes({n: s for n, s in outputs.items() if n in inputs}, work.elements_written)
        new = _bytes({name: spec for name, spec in outputs.items() if name not in inputs})
        if not case.parameters.get("grad"):
            return read, written + new
        flowing = {n: s for n, s in inputs.items() if whole_name(n) in self.traits.differentiated}
        return read + new, new + _bytes(flowing)

    def _has_products(self) -> bool:
        """Whose rate can be measured: hwbench has no ceiling for 8 bits, or for float64."""
        floats = {spec.dtype for spec in self.inputs.values() if "float" in spec.dtype}
        has_products = self.traits.has_products or self.usual.work.matrix_flops > 0
        return has_products and bool(floats) and floats <= set(FLOAT_DTYPES)

    def _matrix_dtype(self, case: Case) -> str:
        """The narrowest input's, whatever the reference casts it to."""
        specs = _inputs_in(self.samples.of(case.parameters).arguments).values()
        dtypes = [spec.dtype for spec in specs if spec.dtype in FLOAT_DTYPES]
        dtype = min(dtypes, key=lambda name: DTYPES[name].itemsize, default="float32")
        return "tf32" if dtype == "float32" and case["tf32"] else dtype


class _Lazy(Mapping[str, Any]):
    """Finding edge sizes takes many runs, and a worker or a run of the stated cases needs none."""

    def __init__(self, find: Callable[[], Mapping[str, Any]]) -> None:
        self._found = cache(find)

    def __getitem__(self, key: str) -> Any:
        return self._found()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._found())

    def __len__(self) -> int:
        return len(self._found())


class _Suites(_Lazy):
    def __init__(self, suites: Mapping[str, Callable[[], Any]]) -> None:
        super().__init__(lambda: {name: cache(find) for name, find in suites.items()})

    def __getitem__(self, key: str) -> Any:
        return super().__getitem__(key)()


def _inputs_in(arguments: Parameters) -> dict[str, Input]:
    return {name: a for name, a in flattened(arguments).items() if isinstance(a, Input)}


def _bytes(specs: Mapping[str, Output], touched: Mapping[str, int] | None = None) -> int:
    return sum(
        min(spec.numel, spec.numel if touched is None else touched[name])
        * torch_dtype(spec.dtype).itemsize
        for name, spec in specs.items()
    )


def _device_of(arguments: Parameters) -> str:
    return str(next(iter(tensors_in(arguments).values())).device)
