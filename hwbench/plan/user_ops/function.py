"""A reference and its inputs as their author gave them, and what running them once shows."""

import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from hwbench.core.dtypes import dtype_name
from hwbench.core.errors import UsageError, describe
from hwbench.core.lists import substituted, whole_name
from hwbench.core.op import MADE, Input, Option, Output
from hwbench.plan.user_ops.calling import (
    AdaptedKernel,
    Convention,
    Function,
    named_arguments,
    named_outputs,
    tensors_in,
)
from hwbench.plan.user_ops.devices import OnDevice, seeded
from hwbench.plan.user_ops.values import with_pattern
from hwbench.plan.user_ops.work import NeedsValues, Work, counting

Parameters = Mapping[str, Any]
Scope = Callable[[], AbstractContextManager[object]]
_LIBRARIES = (
    Path(__file__).parents[2],
    Path(torch.__file__).parent,
    Path(warnings.__file__).parent,
)


class Refused(UsageError):
    """The user's code does not take these parameters, or these values."""


@dataclass(frozen=True)
class Sample:
    """What one call takes and gives."""

    arguments: dict[str, Any]
    """With an `Input` for each tensor."""
    outputs: dict[str, Any]
    convention: Convention
    work: Work
    weights: dict[str, Output] = field(default_factory=dict)
    """The parameters of a reference that is a module."""
    named_devices: frozenset[str] = frozenset()
    """The kinds of device that the reference would use, whatever its inputs' is."""


@dataclass(frozen=True)
class Run:
    sample: Sample
    inputs: dict[str, Tensor]
    """As they were before the call."""
    results: dict[str, Tensor]
    gradients: dict[str, Tensor | None]


class UserFunction(ABC):
    name: str
    summary: str
    sizes: dict[str, int]
    options: dict[str, Option]
    """With `dtype`, if the inputs can be made in several."""
    scope: Scope = nullcontext
    """Around all of the author's code."""
    hint = ""
    """What to add to the message if it cannot be checked."""
    has_gradients = False
    """Whether kernels may be asked for them."""
    is_benchmark = False
    """A benchmark's kernels may be written for its stated cases alone."""
    is_built = False
    """Whether each case has a module of its own, and is scaled down if that is too large."""

    @abstractmethod
    def make(self, parameters: Parameters) -> Any:
        """The arguments, as a dict of keywords or a tuple."""

    @abstractmethod
    def reference(self, parameters: Parameters, device: str) -> Function: ...

    def stated_cases(self) -> list[dict[str, Any]]:
        return [{}]

    def declared(self, parameters: Parameters) -> Sample | None:
        """If its author has stated the shapes, so that nothing has to run."""
        return None

    def adapted(self, kernel: Function, sample: Sample, device: str) -> AdaptedKernel:
        return AdaptedKernel(kernel, sample.convention, *new_and_changed(sample))

    def made(
        self, parameters: Parameters, device: str, seed: int
    ) -> tuple[dict[str, Any], Convention]:
        with self.scope(), _refusing("its input maker"):
            reference = self.reference(parameters, "meta")
            with seeded(seed), OnDevice(device):
                return named_arguments(self.make(parameters), reference)

    def run(
        self,
        parameters: Parameters,
        device: str,
        seed: int = 0,
        *,
        values: str = MADE,
        call_seed: int = 0,
        differentiated: Collection[str] = (),
    ) -> Run:
        """In torch and in the inputs' own dtypes, on the host or on the meta device."""
        arguments, convention = self.made(parameters, device, seed)
        for name, tensor in tensors_in(arguments).items():
            if dtype_name(tensor.dtype).startswith("float4"):
                raise Refused(f"{name} is FP4, which torch cannot compare: pass its bytes as uint8")
        inputs = {n: with_pattern(t, values, seed) for n, t in tensors_in(arguments).items()}
        given = {name: tensor.detach().clone() for name, tensor in inputs.items()}
        wanted = [given[n].requires_grad_() for n in given if whole_name(n) in differentiated]
        # What a reference caches for itself must not be left on the meta device.
        placed = OnDevice(device, by_default=device != "meta")
        with self.scope(), _refusing("its reference"):
            reference = self.reference(parameters, device)
            is_module = isinstance(reference, torch.nn.Module)
            own = cast(Any, reference).named_parameters(prefix=".") if is_module else ()
            weights = dict(own)
            with (
                seeded(call_seed),
                torch.enable_grad(),
                counting({**weights, **given}) as counted,
            ):
                with placed:
                    returned = convention.call(reference, substituted(arguments, given))
                written = [tensor for tensor in given.values() if tensor._version]
                results = named_outputs(returned, arguments, written)
                for result in results.values():
                    counted.note_read(result)
                found = _gradients(results, wanted, counted.work) if wanted else ()
        results = {name: result.detach() for name, result in results.items()}
        changed = {name: t for name, t in given.items() if _has_changed(t, inputs[name])}
        if not results and not changed:
            raise Refused("its reference returns nothing, and changes no input")
        specs = substituted(arguments, {name: _input(tensor) for name, tensor in inputs.items()})
        outputs = {name: specs[name] for name in map(whole_name, changed)}
        outputs |= {n: Output(tuple(t.shape), dtype_name(t.dtype)) for n, t in results.items()}
        held = {name: _input(weight) for name, weight in weights.items()}
        sample = Sample(specs, outputs, convention, counted.work, {**held}, frozenset(placed.named))
        names = (name for name in given if whole_name(name) in differentiated)
        return Run(sample, inputs, {**changed, **results}, dict(zip(names, found, strict=True)))


def new_and_changed(sample: Sample) -> tuple[list[str], list[str]]:
    """The outputs that are tensors of their own, and those that are inputs."""
    changed = [name for name in sample.outputs if name in sample.arguments]
    return [name for name in sample.outputs if name not in changed], changed


def _input(tensor: Tensor) -> Input:
    is_usual = tensor.is_contiguous() or 0 in tensor.stride()
    strides = None if is_usual else tensor.stride()
    return Input(tuple(tensor.shape), dtype_name(tensor.dtype), MADE, strides=strides)


def _has_changed(tensor: Tensor, before: Tensor) -> bool:
    if tensor._version or tensor.is_meta:
        return bool(tensor._version)
    # Batch norm updates its statistics without counting a version.
    return not torch.allclose(tensor.double(), before.double(), 0, 0, equal_nan=True)


def _gradients(
    results: Mapping[str, Tensor], inputs: list[Tensor], work: Work
) -> tuple[Tensor | None, ...]:
    flowing, forward = [t for t in results.values() if t.is_floating_point()], work.matrix_flops
    found = torch.autograd.grad(
        flowing, inputs, [*map(torch.ones_like, flowing)], allow_unused=True
    )
    work.masked_flops = work.masked_flops * work.matrix_flops // max(forward, 1)
    return found


@contextmanager
def _refusing(culprit: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Refused:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not any(map(Path(f.filename).is_relative_to, _LIBRARIES))]
        where = "".join(f" ({frame.filename}:{frame.lineno})" for frame in own[-1:])
        cause = error.__cause__ if isinstance(error, NeedsValues) else error
        what = f"raised {describe(cause or error)}{where}" if own else f"is not usable: {error}"
        raise Refused(f"{culprit} {what}") from error
