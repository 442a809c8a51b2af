"""One kernel on one problem: the calls that are made, and what is checked after each."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from hwbench.core.case import Case
from hwbench.core.device import Device, Observation, TorchDevice
from hwbench.core.errors import Declined, KernelCrash, KernelFault, Unavailable
from hwbench.core.hard_cases import long_cases, neighbours
from hwbench.core.lists import whole_name
from hwbench.core.overwrites import overwritten_by
from hwbench.core.phases import Phase, phase
from hwbench.core.settings import Tolerance
from hwbench.verify import causes, randomness, streams
from hwbench.verify.allocations import GuardedAllocations
from hwbench.verify.buffers import HUGE_GUARD, NAN_GUARD, bits
from hwbench.verify.calling import Caller
from hwbench.verify.compare import Mismatch, first_difference, judge
from hwbench.verify.problem import Problem
from hwbench.verify.strength import Strength
from hwbench.verify.tensors import specified

REPEATS = 2
# Under a second of simulation.
_STEPS_OF_A_LONG_CASE = 600


class Trial(Caller):
    """Raises one of `KERNEL_OUTCOMES` for what the kernel did. Any other error is not its doing."""

    def __init__(
        self,
        problem: Problem,
        function: Callable[..., Any],
        tolerance: Tolerance | None = None,
        scope: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        super().__init__(problem, function, scope)
        self.tolerance = tolerance
        self.error_ratio = 0.0
        self.strength: Strength | None = None
        """Set by a caller who wants to know it."""
        self.deterministic: bool | None = None
        self.observation: Observation | None = None
        """Of the first call, even if its outputs were wrong."""
        self.accepted: dict[int, dict[str, Tensor]] = {}
        """For each draw of input values, the first outputs that passed."""

        self._may_change = {*problem.listed_outputs, *overwritten_by(function)}
        self._variant = 0
        self._choices: Mapping[str, str] = {}

    def verify(self) -> None:
        # First with everything poisoned, including what the kernel allocates.
        self._first_call()
        self._other_variants()

        # Then as a program would call it: new values at the same addresses, and no poison.
        self._guard(HUGE_GUARD)
        with _context("right at first, wrong on a call with fresh values"):
            outputs = self._checked_call(1)
        if self.problem.op.random_input:
            randomness.require_redrawn(self.problem, self.accepted[0], self.accepted[1])
        # A simulator repeats itself bit for bit, and looks for races in its own way.
        if not self.observation:
            outputs.clear()
            outputs = self._repeated_call()
            if isinstance(self.device, TorchDevice):
                self._queued_call(self.device, outputs)
            else:
                self._repeated_call()

        history = self.problem.op.common(self.problem.case, "history")
        if history == "varied":
            self._calls_with_other_parameters()
        elif history == "interleaved" and self.problem.differentiated:
            self._interleaved_calls()

    def _first_call(self) -> None:
        self._guard(NAN_GUARD)
        self._poison_outputs()
        try:
            self._checked_call(0, GuardedAllocations(self.device.torch_device))
        except Mismatch as fault:
            fault.cause = causes.likely_cause(self.problem, fault, self._unpoisoned)
            raise

    def _other_variants(self) -> None:
        """A device may pick any of an autotuned kernel's configurations."""
        seen, variant = self.observation, 1
        while seen and variant < seen.variants:
            other = self._sibling(self.problem)
            other._variant, variant = variant, variant + 1
            other._first_call()
            assert other.observation
            self.error_ratio = max(self.error_ratio, other.error_ratio)
            seen.variants = max(seen.variants, other.observation.variants)
            seen.unchecked += [c for c in other.observation.unchecked if c not in seen.unchecked]
            if seen.unchecked:
                seen.builds.clear()

    def _repeated_call(self) -> dict[str, Tensor]:
        self._poison_outputs()
        try:
            return self._checked_call(1)
        except KernelFault as fault:
            self.deterministic = False
            raise in_context(fault, "not deterministic, and wrong on a repeat call") from None

    def _unpoisoned(self, guard: int) -> dict[str, Tensor]:
        """The outputs of a first call whose unwritten memory holds zeros."""
        trial = self._sibling(self.problem)
        trial._guard(guard)
        for name in trial._given:
            trial._buffers[name].fill(0)
        return trial._observed_call(0, GuardedAllocations(self.device.torch_device, 0, guard))

    def _queued_call(self, device: TorchDevice, last_outputs: dict[str, Tensor]) -> None:
        """As a program makes it: the inputs are still being written when the kernel is called,
        and the next work in the stream reads the outputs."""
        # The allocator hands out again what held the last outputs, or the kernel's temporaries.
        # None of it may hold the answer, so those are cleared, and these get other values.
        while last_outputs:
            bits(last_outputs.popitem()[1]).zero_()
        self._observed_call(0, None)
        with phase(Phase.INPUTS):
            self._poison_outputs()
            for name in self.problem.inputs:
                if self._buffers[name].tensor.is_floating_point():
                    self._buffers[name].fill(0)
            device.synchronize()
            streams.hold_back(device)
            self.load(1)
        with self.running():
            returned = self.call()
            with phase(Phase.JUDGE):
                outputs = self.outputs_of(returned)
                copies = {name: tensor.detach().clone() for name, tensor in outputs.items()}
            device.synchronize()
        streams.require_finished(copies, outputs)
        with _context("wrong on a repeat call, made while the stream was still writing its inputs"):
            self._check(outputs)

    def _calls_with_other_parameters(self) -> None:
        """Whatever a kernel keeps under a key that lacks a parameter is wrong in one of these."""
        for name, case in neighbours(self.problem.op, self.problem.case):
            other = f"a call with {name}={str(case[name]).lower()}"
            with _context(f"right at first, wrong on {other}"), suppress(Declined, Unavailable):
                self._sibling(self._other_problem(case))._first_call()
            with _context(f"right at first, wrong after {other}", causes.SHARED_STATE):
                self._checked_call(1)

    def _interleaved_calls(self) -> None:
        """Other values show a shared workspace, and other sizes whatever follows from those."""
        op, case = self.problem.op, self.problem.case
        self._interleaved_call(case)
        for _, other in islice(neighbours(op, case), 1):
            with suppress(Declined, Unavailable):
                self._interleaved_call(other)

    def _interleaved_call(self, second: Case) -> None:
        """Two forward passes, and then the first one's backward pass."""
        other = self._sibling(self._other_problem(second))
        other._guard(HUGE_GUARD)
        other.load(0)
        self._before_backward = other._forward_pass
        try:
            context = "wrong when a second forward pass came before its backward pass"
            with _context(context, causes.SHARED_STATE):
                self._checked_call(1)
        finally:
            self._before_backward = lambda: None

    def _other_problem(self, case: Case) -> Problem:
        return Problem(self.problem.op, case, self.problem.seed + 1, self.device)

    def _sibling(self, problem: Problem) -> "Trial":
        trial = Trial(problem, self.function, self.tolerance, self.scope)
        trial._variant = self._variant
        return trial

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
        expected = self.problem.expected(self.draw, outputs)
        if self.strength and not self.draw:
            expected = self.strength.watching(expected)
        ratio = judge(outputs, expected, self.tolerance, self.problem.errors_cancel)
        self.error_ratio = max(self.error_ratio, ratio)
        # Draw 0 is used once, so its outputs matter only to show that a random op drew again.
        if known is None and (self.draw or self.problem.op.random_input):
            self.accepted[self.draw] = {n: tensor.detach().clone() for n, tensor in outputs.items()}

    def check_memory(self) -> None:
        """Nothing but the outputs, and what the kernel declares, may have changed."""
        self._check_guards()
        if changed := self._changed_inputs():
            raise KernelFault(changed)

    def _check_guards(self) -> None:
        for name, buffer in self._buffers.items():
            if stray := buffer.stray_write():
                raise KernelFault(f"wrote outside {name}, {stray}")

    def _changed_inputs(self) -> str | None:
        found = [
            (name, difference)
            for name, values in self.problem.values(self.draw).items()
            if whole_name(name) not in self._may_change
            and (difference := first_difference(self._buffers[name].tensor, values))
        ]
        if not found:
            return None
        (name, difference), *rest = found
        others = ", ".join(dict.fromkeys(whole_name(other) for other, _ in rest))
        return f"changed its input {name}: {difference}" + (f", and {others} too" if rest else "")

    def _checked_call(
        self, draw: int, allocations: GuardedAllocations | None = None
    ) -> dict[str, Tensor]:
        try:
            outputs = self._observed_call(draw, allocations)
            if allocations:
                allocations.check(outputs)
            self._check(outputs)
        except (KernelFault, KernelCrash) as fault:
            if self._choices:
                fault.args = (f"with {'; '.join(self._choices.values())}: {fault}",)
            raise
        return outputs

    def _observed_call(
        self, draw: int, allocations: GuardedAllocations | None
    ) -> dict[str, Tensor]:
        with phase(Phase.INPUTS):
            self.load(draw)
            self.device.synchronize()
            # Not under the simulator's eye, since a user's op runs torch code to say.
            is_long = _is_long(self.problem)
        with self.running(), allocations or nullcontext(), self.device.observe() as observation:
            if observation:
                observation.most_steps = _STEPS_OF_A_LONG_CASE if is_long else None
                observation.variant, self._choices = self._variant, observation.choices
                fresh = (name for name in self._given if name not in self.problem.inputs)
                observation.unwritten += [self._tensors[name] for name in fresh]
            returned = self.call()
            self.device.synchronize()
            with phase(Phase.JUDGE):
                outputs = self.outputs_of(returned)
            if observation:
                observation.outputs = outputs
                observation.unspecified = {n: self.problem.judged[n].unspecified for n in outputs}
        if observation:
            observation.outputs, observation.unwritten = {}, []
        self.observation = self.observation or observation
        return outputs

    def _check(self, outputs: Mapping[str, Tensor]) -> None:
        """A changed input is a fault, but the numbers get their verdict all the same."""
        self._check_guards()
        changed = self._changed_inputs()
        try:
            self.accept(outputs)
        except KernelFault as fault:
            if changed:
                in_context(fault, f"{changed}; its numbers are wrong too")
            raise
        if changed:
            verdict = f"its numbers are right, with err/bound {self.error_ratio:.2f}"
            overwrote = KernelFault(f"{changed}; {verdict}")
            overwrote.cause = causes.OVERWRITES
            raise overwrote


def _is_long(problem: Problem) -> bool:
    """Only a simulator asks, and finding the long cases takes time."""
    is_observed = type(problem.device).observe is not Device.observe
    return is_observed and problem.case in long_cases(problem.op)


@contextmanager
def _context(text: str, cause: str | None = None) -> Iterator[None]:
    try:
        yield
    except KernelFault as fault:
        fault.cause = cause or fault.cause
        raise in_context(fault, text) from None


def in_context(fault: KernelFault, context: str) -> KernelFault:
    fault.args = (f"{context}: {fault}",)
    return fault
