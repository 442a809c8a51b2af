"""A capture as a problem that a trial can run."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hwbench.capture.differences import Regions, compared_elements
from hwbench.capture.manifest import Manifest, SavedBuffer
from hwbench.core.case import Case
from hwbench.core.device import Device
from hwbench.core.dtypes import torch_dtype
from hwbench.core.errors import UsageError
from hwbench.core.lists import whole_name
from hwbench.core.op import Input, Op, Output
from hwbench.core.parameters import make_case
from hwbench.plugins.registry import registry
from hwbench.verify.problem import Problem
from hwbench.verify.tensors import size_in_bytes

# As read, on the device, as the kernel wrote it, and the masks that compare those.
_COPIES = 6


class SavedProblem(Problem):
    """Creating it checks the manifest against the op, and reads no values."""

    def __init__(self, manifest: Manifest, op: Op, case: Case, device: Device) -> None:
        super().__init__(op, case, manifest.seed, device)
        self.manifest = manifest

    @cached_property
    def saved_inputs(self) -> dict[str, Tensor]:
        files = {name: buffer.before for name, buffer in self.manifest.buffers.items()}
        return {n: file.load().to(self.device.torch_device) for n, file in files.items() if file}

    @cached_property
    def saved_outputs(self) -> dict[str, Tensor]:
        files = {name: buffer.expected for name, buffer in self.manifest.buffers.items()}
        return {name: file.load() for name, file in files.items() if file}

    def values(self, draw: int) -> dict[str, Tensor]:
        return self.saved_inputs

    def ignored(self, name: str) -> Regions:
        return [*self.manifest.buffers[name].ignored, *unspecified(self.judged[name])]

    def bytes_needed(self) -> int:
        return _COPIES * size_in_bytes({**self.inputs, **self.judged}.values())


class SavedCase(SavedProblem):
    """One draw of values comes from the files, and the others from the seed, as they did then."""

    def values(self, draw: int) -> dict[str, Tensor]:
        return self.saved_inputs if draw == self.manifest.draw else Problem.values(self, draw)

    def bytes_needed(self) -> int:
        return Problem.bytes_needed(self) + size_in_bytes(self.judged.values()) * _COPIES


def unspecified(spec: Output) -> Regions:
    last = len(spec.shape) - 1
    spots = (at % spec.shape[last] for at in spec.unspecified)
    return [(last, range(at, at + 1)) for at in spots]


def roles(problem: Problem) -> dict[str, tuple[str, Output]]:
    """Each tensor's role and description."""
    read, written = problem.inputs, problem.judged
    return {
        name: ("output" if name not in read else "inplace" if name in written else "input", spec)
        for name, spec in {**read, **written}.items()
    }


def rounded_reference(problem: Problem, draw: int) -> dict[str, Tensor]:
    """The float64 answers, in the outputs' own dtypes."""
    outputs = {
        name: torch.empty(spec.shape, dtype=torch_dtype(spec.dtype))
        for name, spec in problem.judged.items()
    }
    for name, first, estimate in problem.expected(draw):
        value = estimate.value
        (outputs[name][first : first + len(value)] if value.dim() else outputs[name]).copy_(value)
    return outputs


def saved_case(manifest: Manifest, op: Op, case: Case, device: Device) -> SavedCase:
    problem = SavedCase(manifest, op, case, device)
    wanted = {name: _described(role, spec) for name, (role, spec) in roles(problem).items()}
    given = {name: _described(buffer.role, buffer) for name, buffer in manifest.buffers.items()}
    for name in {**wanted, **given}:
        if wanted.get(name) != given.get(name):
            raise UsageError(
                f"{manifest.path}: {name} is {given.get(name, 'missing')} here, "
                f"but {wanted.get(name, 'no buffer')} in {case.id}"
            )
    return problem


def dumped_problem(manifest: Manifest, device: Device) -> SavedProblem:
    """The manifest stands in for an op's definition."""
    buffers = manifest.buffers.items()
    arguments = _listed({n: Input(b.shape, b.dtype) for n, b in buffers if b.role != "output"})
    arguments |= manifest.scalars
    outputs = _listed({n: Output(b.shape, b.dtype) for n, b in buffers if b.role != "input"})
    if manifest.op:
        try:
            arguments, outputs = _fitted(registry().op(manifest.op), arguments, outputs)
        except UsageError as error:
            raise UsageError(f"{manifest.path}: {error}") from None
    op = Op(
        name=manifest.op or "the capture",
        summary="",
        sizes={},
        arguments=lambda _: arguments,
        outputs=lambda _: outputs,
        reference=_no_reference,
        flops=lambda _: 0,
        suites={},
        edge_sizes={},
        mutants=(),
        variants=(),
    )
    problem = SavedProblem(manifest, op, make_case(op, {}), device)
    if not any(compared_elements(b.shape, problem.ignored(n)) for n, b in buffers if b.expected):
        raise UsageError(f"{manifest.path}: there is nothing to compare: all of it is ignored")
    return problem


def _listed(flat: Mapping[str, Output]) -> dict[str, Any]:
    """With `blobs[0]`, `blobs[1]` and so on gathered as `blobs`."""
    return {
        name: flat.get(name) or [flat[f"{name}[{at}]"] for at in range(count)]
        for name, count in Counter(map(whole_name, flat)).items()
    }


def _fitted(
    op: Op, arguments: Mapping[str, Any], outputs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """In the op's order and types, and with the positions that it leaves open."""
    default = make_case(op, {})
    usual_arguments, usual_outputs = op.arguments(default), op.outputs(default)
    for verb, usual, given in (
        ("takes", usual_arguments, arguments),
        ("writes", usual_outputs, outputs),
    ):
        if set(usual) != set(given):
            faults = [f"{name} is missing" for name in usual if name not in given]
            faults += [f"{name} is not among them" for name in given if name not in usual]
            raise UsageError(f"{op.name} {verb} {', '.join(usual)}: {'; '.join(faults)}")
    return (
        {name: _typed(name, arguments[name], usual) for name, usual in usual_arguments.items()},
        {name: _typed(name, outputs[name], usual) for name, usual in usual_outputs.items()},
    )


def _typed(name: str, given: Any, usual: Any) -> Any:
    if type(usual) is float and type(given) is int:
        return float(given)
    if isinstance(usual, Output) and isinstance(given, Output):
        fits = given.shape and max(usual.unspecified, default=0) < given.shape[-1]
        return replace(given, unspecified=usual.unspecified if fits else ())
    if given is None or usual is None or type(given) is type(usual):
        return given
    kind = "a buffer" if isinstance(usual, Output) else f"of type {type(usual).__name__}"
    raise UsageError(f"{name} must be {kind}")


def _described(role: str, spec: Output | SavedBuffer) -> str:
    return f"an {role}, {spec.dtype} {list(spec.shape)},"


def _no_reference(**_: Any) -> None:
    raise AssertionError("a dump is judged against its own files")
