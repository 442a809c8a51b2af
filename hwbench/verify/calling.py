"""Calls a kernel, forwards and backwards, on tensors that lie between guard bands."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hwbench.core.backward import backward_of
from hwbench.core.dtypes import torch_dtype
from hwbench.core.errors import Declined, KernelFault, describe
from hwbench.core.lists import flattened, substituted
from hwbench.core.op import gradient_of
from hwbench.core.phases import kernel_code
from hwbench.core.signature import fills_outputs
from hwbench.verify.autograd import lacks_a_formula, refused_by_autograd
from hwbench.verify.backward import BackwardPass
from hwbench.verify.buffers import UNWRITTEN, Buffer
from hwbench.verify.problem import Problem
from hwbench.verify.tensors import named_results, size_in_bytes


class Caller:
    def __init__(
        self,
        problem: Problem,
        function: Callable[..., Any],
        scope: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """`scope` puts the kernel's own global state in place, for as long as it runs."""
        self.problem, self.function, self.scope = problem, function, scope
        self.device = problem.device

        in_place = [name for name in problem.outputs if name in problem.inputs]
        self._fills = fills_outputs(function, problem.op)
        self._given = list(problem.outputs) if self._fills else in_place
        backward = backward_of(function) if problem.differentiated else None
        self._backward = BackwardPass(problem, backward) if backward else None
        self._given += self._backward.filled if self._backward else []
        specs = {**{name: problem.judged[name] for name in self._given}, **problem.inputs}
        self._buffers = {
            name: Buffer(problem.placement(name), torch_dtype(spec.dtype), self.device.torch_device)
            for name, spec in specs.items()
        }
        self._before_backward: Callable[[], object] = lambda: None
        self.draw = 0
        """The draw of input values that is in place."""
        self._tensors: dict[str, Tensor] = {}
        self._arguments: dict[str, Any] = {}
        self._sent: Mapping[str, Any] = {}

    def load(self, draw: int) -> None:
        """Put a draw of input values in place, which also restores what a call changes in place."""
        self.draw = draw
        for name, values in self.problem.values(draw).items():
            self._buffers[name].write(values)
        self._tensors = {name: buffer.tensor.detach() for name, buffer in self._buffers.items()}
        if self._backward:
            self._backward.load(self._tensors)
        else:
            for name in self.problem.differentiated:
                self._tensors[name].requires_grad_()
        to_fill = self.problem.listed_outputs if self._fills else {}
        self._arguments = substituted({**self.problem.arguments, **to_fill}, self._tensors)
        self._sent = self.device._send(self._arguments)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around each `call` and the wait for its work: what goes wrong there is the kernel's."""
        with self.scope(), kernel_code():
            yield

    def call(self) -> Any:
        """Run the kernel, and with `grad=true` its backward pass. This much is timed."""
        if not self.problem.differentiated:
            return self.function(**self._sent)
        if self._backward:
            returned, kept = self._forward_pass()
            self._before_backward()
            return returned, self._backward.call(kept)
        with torch.enable_grad():
            outputs = self._forward_outputs(self._forward_pass())
            self._before_backward()
            gradients = self._gradients(outputs)
        return dict(zip(self.problem.judged, [*outputs.values(), *gradients], strict=True))

    def outputs_of(self, returned: Any) -> dict[str, Tensor]:
        if not self.problem.differentiated:
            return self._fetched(returned)
        if self._backward:
            returned = {**self._fetched(returned[0]), **self._backward.gradients(returned[1])}
        return {name: self._well_formed(name, tensor) for name, tensor in returned.items()}

    def returned_bytes(self) -> int:
        """The size of the outputs that the kernel has to allocate itself."""
        judged = self.problem.judged
        return size_in_bytes(spec for name, spec in judged.items() if name not in self._given)

    def _fetched(self, returned: Any) -> dict[str, Tensor]:
        return self._forward_outputs(self.device._fetch(self._arguments, self._sent, returned))

    def _forward_pass(self) -> Any:
        """Of a case with gradients."""
        if self._backward:
            return self._backward.forward(self.function, self._sent)
        try:
            return self.function(**self._arguments)
        except RuntimeError as error:
            again = partial(self.function, **self._arguments)
            if isinstance(error, NotImplementedError) or not refused_by_autograd(again):
                raise
            raise Declined(f"it runs only without autograd: {describe(error)}") from None

    def _gradients(self, outputs: Mapping[str, Tensor]) -> tuple[Tensor | None, ...]:
        outputs = {name: t for name, t in outputs.items() if t.is_floating_point()}
        if not all(output.requires_grad for output in outputs.values()):
            raise Declined("its outputs carry no gradient")
        try:
            return torch.autograd.grad(
                list(outputs.values()),
                [self._tensors[name] for name in self.problem.differentiated],
                [self._tensors[gradient_of(name)] for name in outputs],
                allow_unused=True,
            )
        except RuntimeError as error:
            if lacks_a_formula(error, outputs.values()):
                raise Declined(str(error)) from None
            raise

    def _forward_outputs(self, returned: Any) -> dict[str, Tensor]:
        outputs = {name: self._tensors[name] for name in self._given}
        listed = self.problem.listed_outputs
        if wanted := {n: s for n, s in listed.items() if flattened({n: s}).keys() - outputs}:
            # It may return those that it changes in place too, which are judged where they lie.
            if isinstance(returned, tuple | list) and len(returned) == len(listed) > len(wanted):
                with suppress(ValueError):
                    outputs = {**named_results(listed, returned), **outputs}
            try:
                if self.problem.outputs.keys() - outputs:
                    outputs.update(named_results(wanted, returned))
            except ValueError as what:
                raise KernelFault(f"returned {what}, expected {', '.join(wanted)}") from None
        return {name: self._well_formed(name, outputs[name]) for name in self.problem.outputs}

    def _well_formed(self, name: str, tensor: Any) -> Tensor:
        if not isinstance(tensor, Tensor):
            what = "None" if tensor is None else f"a {type(tensor).__name__}"
            raise KernelFault(f"{name} is {what}, expected a tensor")
        spec = self.problem.judged[name]
        for what, got, expected in (
            ("shape", list(tensor.shape), list(spec.shape)),
            ("dtype", tensor.dtype, torch_dtype(spec.dtype)),
            ("device", tensor.device, torch.device(self.device.torch_device)),
            ("layout", tensor.layout, torch.strided),
        ):
            if got != expected:
                raise KernelFault(f"{name} has {what} {got}, expected {expected}")
        return tensor

    def _guard(self, word: int) -> None:
        for buffer in self._buffers.values():
            buffer.guard(word)

    def _poison_outputs(self) -> None:
        for name in self._given:
            self._buffers[name].fill(UNWRITTEN)
