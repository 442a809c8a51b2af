"""One kernel on one problem: the calls that are made, and what is checked after each."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hwbench.core.device import Observation
from hwbench.core.dtypes import torch_dtype
from hwbench.core.errors import Declined, KernelFault, describe
from hwbench.core.lists import flattened, substituted
from hwbench.core.op import gradient_of
from hwbench.core.phases import Phase, kernel_code, phase
from hwbench.core.settings import Tolerance
from hwbench.core.signature import fills_outputs
from hwbench.verify import randomness
from hwbench.verify.allocations import GuardedAllocations
from hwbench.verify.autograd import lacks_a_formula, refused_by_autograd
from hwbench.verify.buffers import HUGE_GUARD, NAN_GUARD, UNWRITTEN, Buffer, bits
from hwbench.verify.compare import first_difference, judge
from hwbench.verify.problem import Problem
from hwbench.verify.tensors import named_results, size_in_bytes, specified

REPEATS = 2


class Trial:
    """Raises one of `KERNEL_OUTCOMES` for what the kernel did. Any other error is not its doing."""

    def __init__(
        self,
        problem: Problem,
        function: Callable[..., Any],
        tolerance: Tolerance | None = None,
        scope: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`scope` puts the kernel's own global state in place, for as long as it runs."""
        self.scope = scope
        self.problem, self.function, self.tolerance = problem, function, tolerance
        self.device = problem.device
        self.error_ratio = 0.0
        self.deterministic: bool | None = None
        self.observation: Observation | None = None
        """Of the first call, even if its outputs were wrong."""
        self.accepted: dict[int, dict[str, Tensor]] = {}
        """For each draw of input values, the first outputs that passed."""

        in_place = [name for name in problem.outputs if name in problem.inputs]
        self._fills = fills_outputs(function, problem.op)
        self._given = list(problem.outputs) if self._fills else in_place
        specs = {**{name: problem.outputs[name] for name in self._given}, **problem.inputs}
        self._buffers = {
            name: Buffer(problem.placement(name), torch_dtype(spec.dtype), self.device.torch_device)
            for name, spec in specs.items()
        }
        self.draw = 0
        """The draw of input values that is in place."""
        self._tensors: dict[str, Tensor] = {}
        self._arguments: dict[str, Any] = {}
        self._sent: Mapping[str, Any] = {}

    def verify(self) -> None:
        # First with everything poisoned, including what the kernel allocates.
        self._guard(NAN_GUARD)
        self._poison_outputs()
        self._checked_call(0, GuardedAllocations(self.device.torch_device))

        # Then as a program would call it: new values at the same addresses, and no poison.
        self._guard(HUGE_GUARD)
        try:
            self._checked_call(1)
        except KernelFault as fault:
            raise in_context(fault, "right at first, wrong on a call with fresh values") from None
        if self.problem.op.random_input:
            randomness.require_redrawn(self.problem, self.accepted[0], self.accepted[1])
        # A simulator runs one program after another, so repeating a call there shows no race.
        for _ in range(0 if self.observation else REPEATS):
            self._poison_outputs()
            try:
                self._checked_call(1)
            except KernelFault as fault:
                self.deterministic = False
                raise in_context(fault, "not deterministic, and wrong on a repeat call") from None

    def load(self, draw: int) -> None:
        """Put a draw of input values in place, which also restores what a call changes in place."""
        self.draw = draw
        for name, values in self.problem.values(draw).items():
            self._buffers[name].tensor.copy_(values)
        self._tensors = {name: buffer.tensor.detach() for name, buffer in self._buffers.items()}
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
        with torch.enable_grad():
            outputs = self._forward_outputs(self._call_with_gradients())
            gradients = self._gradients(outputs)
        return dict(zip(self.problem.judged, [*outputs.values(), *gradients], strict=True))

    def outputs_of(self, returned: Any) -> dict[str, Tensor]:
        if not self.problem.differentiated:
            return self._forward_outputs(self.device._fetch(self._arguments, self._sent, returned))
        return {name: self._well_formed(name, tensor) for name, tensor in returned.items()}

    def accept(self, outputs: Mapping[str, Tensor]) -> None:
        """Judge the outputs of the last call, unless the same bytes have already passed."""
        outputs = {name: specified(self.problem.judged[name], t) for name, t in outputs.items()}
        known = self.accepted.get(self.draw)
        if known is not None:
            same = all(torch.equal(bits(outputs[name]), bits(known[name])) for name in known)
            self.deterministic = same and self.deterministic is not False
            if same:
                return
            if self.problem.op.random_input:
                randomness.require_repeated(self.problem, known, outputs)
        ratio = judge(outputs, self.problem.expected(self.draw, outputs), self.tolerance)
        self.error_ratio = max(self.error_ratio, ratio)
        # Draw 0 is used once, so its outputs matter only to show that a random op drew again.
        if known is None and (self.draw or self.problem.op.random_input):
            self.accepted[self.draw] = {n: tensor.detach().clone() for n, tensor in outputs.items()}

    def returned_bytes(self) -> int:
        """The size of the outputs that the kernel has to allocate itself."""
        judged = self.problem.judged
        return size_in_bytes(spec for name, spec in judged.items() if name not in self._given)

    def check_memory(self) -> None:
        """Nothing but the outputs may have changed."""
        for name, buffer in self._buffers.items():
            if stray := buffer.stray_write():
                raise KernelFault(f"wrote outside {name}, {stray}")
        for name, values in self.problem.values(self.draw).items():
            if name in self.problem.outputs:
                continue
            if difference := first_difference(self._buffers[name].tensor, values):
                raise KernelFault(f"changed its input {name}: {difference}")

    def _checked_call(self, draw: int, allocations: GuardedAllocations | None = None) -> None:
        with phase(Phase.INPUTS):
            self.load(draw)
            self.device.synchronize()
        with self.running(), allocations or nullcontext(), self.device.observe() as observation:
            returned = self.call()
            self.device.synchronize()
            with phase(Phase.JUDGE):
                outputs = self.outputs_of(returned)
            if observation:
                observation.outputs = outputs
        if observation:
            observation.outputs = {}
        self.observation = self.observation or observation
        for buffer in allocations.buffers if allocations else ():
            if stray := buffer.stray_write():
                names = [n for n, t in outputs.items() if t.data_ptr() == buffer.tensor.data_ptr()]
                what = names[0] if names else f"a {list(buffer.tensor.shape)} tensor of its own"
                raise KernelFault(f"wrote outside {what}, {stray}")
        self.check_memory()
        self.accept(outputs)

    def _call_with_gradients(self) -> Any:
        try:
            return self.function(**self._arguments)
        except RuntimeError as error:
            again = partial(self.function, **self._arguments)
            if isinstance(error, NotImplementedError) or not refused_by_autograd(again):
                raise
            raise Declined(f"it runs only without autograd: {describe(error)}") from None

    def _gradients(self, outputs: Mapping[str, Tensor]) -> tuple[Tensor | None, ...]:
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
        listed = self.problem.listed_outputs.items()
        if wanted := {n: spec for n, spec in listed if flattened({n: spec}).keys() - outputs}:
            try:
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


def in_context(fault: KernelFault, context: str) -> KernelFault:
    fault.args = (f"{context}: {fault}",)
    return fault
