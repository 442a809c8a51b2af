"""Runs a small case, to refuse a reference that can judge nothing and to learn what it is like."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from hwbench.core.dtypes import FLOAT_DTYPES, dtype_name
from hwbench.core.lists import whole_name
from hwbench.core.op import gradient_of
from hwbench.core.specials import Domain
from hwbench.plan.user_ops.function import Parameters, Refused, Run, UserFunction, new_and_changed
from hwbench.plan.user_ops.samples import Samples
from hwbench.plan.user_ops.values import domain_of, may_vary

_MOST_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class Traits:
    domains: dict[str, Domain] = field(default_factory=dict)
    differentiated: frozenset[str] = frozenset()
    repeats: bool = False
    """Whether the input maker gives the same floats under any seed, as when it seeds itself."""
    has_products: bool = False
    named_devices: frozenset[str] = frozenset()


def probe(samples: Samples) -> Traits:
    """Raises `Refused` with the cause."""
    try:
        return _probe(samples, samples.small())
    except Refused:
        # The values may not suit the smaller sizes, as indices would not.
        if samples.small() == samples.defaults or (samples.elements({}) or 0) > _MOST_ELEMENTS:
            raise
        return _probe(samples, samples.defaults)


def _probe(samples: Samples, small: Parameters) -> Traits:
    function = samples.function
    if (elements := samples.elements(small)) is None:
        samples.of(small)
    if not elements or elements > _MOST_ELEMENTS:
        # The judge refuses a random reference too, and says if a problem shows nothing.
        return Traits()
    try:
        first = function.run(small, "cpu")
    except Refused as refusal:
        if isinstance(refusal.__cause__, NotImplementedError) and samples.of(small):
            return Traits()
        raise
    if not _agree(first.results, function.run(small, "cpu", call_seed=1).results):
        raise Refused("its reference is random: the same inputs gave two different answers")
    second = function.run(small, "cpu", 1)
    if _ignores_inputs(first, second):
        raise Refused("its reference ignores its inputs: it reads none of them")
    _require_steady_shapes(function, small, first)
    unversioned = (n for n, t in first.results.items() if n in first.inputs and not t._version)
    samples.always_changed = list(dict.fromkeys(map(whole_name, unversioned)))
    others = (second, function.run(small, "cpu", 2))
    samples.steady = all(run.sample.outputs == first.sample.outputs for run in others)
    floats = [name for name, tensor in first.inputs.items() if may_vary(tensor)]
    return Traits(
        {whole_name(name): domain_of(tensor) for name, tensor in first.inputs.items()},
        _differentiated(function, small, first) if function.has_gradients else frozenset(),
        bool(floats) and _agree(*({n: r.inputs.get(n) for n in floats} for r in (first, second))),
        first.sample.work.matrix_flops > 0,
        first.sample.named_devices,
    )


def _agree(one: Parameters, other: Parameters) -> bool:
    def close(first: Tensor | None, second: Tensor | None) -> bool:
        if first is None or second is None or first.shape != second.shape:
            return False
        # Loosely, since threads may sum in any order.
        return torch.allclose(first.double(), second.double(), 1e-4, 1e-12, equal_nan=True)

    return all(close(tensor, other.get(name)) for name, tensor in one.items())


def _ignores_inputs(first: Run, second: Run) -> bool:
    """A view of an input, or `.tolist()`, reads with no operation. The answers then tell."""
    is_read = any(first.sample.work.elements_read.values())
    differ = not _agree(first.inputs, second.inputs)
    return not is_read and differ and _agree(first.results, second.results)


def _require_steady_shapes(function: UserFunction, small: Parameters, first: Run) -> None:
    """Integers may set an output's shape, since they can be held while the floats change."""
    try:
        outputs = function.run(small, "cpu", values="offset").sample.outputs
    except Refused:
        return
    if outputs != first.sample.outputs:
        raise Refused(
            "the shape of its reference's output depends on floating-point values: "
            "keep those with hwbench.as_made, or pad the output"
        )


def _differentiated(function: UserFunction, small: Parameters, first: Run) -> frozenset[str]:
    """Those that `inputs` gave `requires_grad`, or else each float that the outputs depend on."""
    new, changed = new_and_changed(first.sample)
    floats = {n: t for n, t in first.inputs.items() if dtype_name(t.dtype) in FLOAT_DTYPES}
    wanted = set(map(whole_name, [n for n, t in floats.items() if t.requires_grad] or floats))
    names = {*first.sample.arguments, *new}
    if changed or not wanted or names & set(map(gradient_of, names)):
        return frozenset()
    try:
        gradients = function.run(small, "cpu", differentiated=wanted).gradients
    except Refused:
        return frozenset()
    return frozenset(whole_name(name) for name, found in gradients.items() if found is not None)
