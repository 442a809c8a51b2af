"""A trial on saved buffers. It runs in the worker."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hwbench.capture.differences import blanked, difference
from hwbench.capture.manifest import Manifest
from hwbench.capture.outcome import Difference, Outcome
from hwbench.capture.problems import SavedProblem, dumped_problem, rounded_reference, saved_case
from hwbench.capture.shapes import shape_fault
from hwbench.core.device import Device
from hwbench.core.dtypes import FLOAT_DTYPES, dtype_name
from hwbench.core.errors import KernelFault, UsageError
from hwbench.core.op import Op
from hwbench.core.settings import Tolerance
from hwbench.core.signature import misfit
from hwbench.plugins.registry import registry
from hwbench.results.records import BAD_STATUSES, Result, Timing
from hwbench.timing.checked_calls import CheckedCalls, SavedCalls, checked_timings
from hwbench.timing.trials import TrialTimer, Untimed
from hwbench.verify.allocations import GuardedAllocations
from hwbench.verify.answers import Piece
from hwbench.verify.bounds.rounding import Estimate
from hwbench.verify.buffers import HUGE_GUARD, NAN_GUARD, bits
from hwbench.verify.compare import judge
from hwbench.verify.trial import REPEATS, Trial, in_context

_PIECE_ELEMENTS = 1 << 20


class Replay(Trial):
    """It keeps the outputs whose bytes are to be shown: those that failed, if any did."""

    problem: SavedProblem

    def __init__(
        self, problem: SavedProblem, function: Callable[..., Any], tolerance: Tolerance | None
    ) -> None:
        super().__init__(problem, function, tolerance)
        self._latest: Mapping[str, Tensor] = {}
        self._shown: Mapping[str, Tensor] = {}
        self._all_identical = True
        self._wanted = {
            name: blanked(tensor, problem.ignored(name)).to(self.device.torch_device)
            for name, tensor in problem.saved_outputs.items()
        }

    def load(self, draw: int) -> None:
        self._latest = {}
        super().load(draw)

    def outputs_of(self, returned: Any) -> dict[str, Tensor]:
        self._latest = outputs = super().outputs_of(returned)
        return outputs

    def run(self, timer: TrialTimer | None) -> Timing | Untimed | None:
        self.verify()
        timing = self._time(timer) if timer else None
        # The saved values may be those that only timing reaches.
        if not self._shown:
            self._checked_call(self.problem.manifest.draw)
        return timing

    def _time(self, timer: TrialTimer) -> Timing | Untimed:
        calls = CheckedCalls(self) if self.problem.manifest.case else SavedCalls(self)
        (timing,) = checked_timings(timer.sampler, [calls], timer.cache)
        # A dump does not say how much of each buffer a kernel has to move.
        stated = self.problem if self.problem.manifest.case else None
        return timer.disbelieved(stated, timing) or timing

    def outcome(self, result: Result) -> Outcome:
        outputs = self._shown
        expected: Mapping[str, Tensor] = self.problem.saved_outputs
        if result.status != "passed":
            outputs = self._latest if result.status == "failed" else {}
            expected = self._expected_now() if outputs else {}
        differences = [
            difference(name, tensor, expected[name], self.problem.ignored(name))
            if name in expected
            else Difference(name, 0)
            for name, tensor in outputs.items()
        ]
        derived = self.problem.manifest.case and not self.tolerance
        return Outcome(result, differences, "bound" if derived else "tolerance")

    def _expected_now(self) -> Mapping[str, Tensor]:
        return self.problem.saved_outputs

    def _keep(self, outputs: Mapping[str, Tensor]) -> None:
        """One call that is not identical is enough for the replay not to be."""
        if not self._all_identical:
            return
        self._all_identical = all(self._matches(name, outputs[name]) for name in self._wanted)
        if not (self._shown and self._all_identical):
            self._shown = {name: tensor.detach().clone() for name, tensor in outputs.items()}

    def _matches(self, name: str, tensor: Tensor) -> bool:
        got = blanked(tensor, self.problem.ignored(name))
        return torch.equal(bits(got), bits(self._wanted[name]))


class CaseReplay(Replay):
    """Makes the calls that `hwbench run` made, and judges them as it did."""

    def accept(self, outputs: Mapping[str, Tensor]) -> None:
        self._latest = outputs
        super().accept(outputs)
        if self.draw == self.problem.manifest.draw:
            self._keep(outputs)
            # A trial forgets draw 0, which it does not time.
            if self.draw not in self.accepted:
                self.accepted[self.draw] = {
                    name: blanked(tensor, self.problem.ignored(name))
                    for name, tensor in outputs.items()
                }

    def _expected_now(self) -> Mapping[str, Tensor]:
        if self.draw == self.problem.manifest.draw:
            return self.problem.saved_outputs
        return rounded_reference(self.problem, self.draw)


class DumpReplay(Replay):
    """The saved outputs are the answer: byte for byte, unless there is a tolerance."""

    def verify(self) -> None:
        self._guard(NAN_GUARD)
        self._poison_outputs()
        self._checked_call(0, GuardedAllocations(self.device.torch_device))
        # This fills the outputs with other bytes, so none can match by never being written.
        self._guard(HUGE_GUARD)
        for _ in range(1 + (0 if self.observation else REPEATS)):
            try:
                self._checked_call(0)
            except KernelFault as fault:
                raise in_context(fault, "right at first, wrong on a repeat call") from None
            self._poison_outputs()

    def outcome(self, result: Result) -> Outcome:
        problem, manifest = self.problem, self.problem.manifest
        # Only now, so that a reference which needs values can never stop a replay that works.
        if manifest.op and result.status in BAD_STATUSES and not self._latest:
            op = registry().op(manifest.op)
            if fault := shape_fault(op, problem.arguments, problem.listed_outputs):
                raise UsageError(f"{manifest.path}: {fault}. The kernel's result: {result.reason}")
        return super().outcome(result)

    def accept(self, outputs: Mapping[str, Tensor]) -> None:
        for name, expected in self._wanted.items():
            got = outputs[name]
            if self._matches(name, got) or (
                self._shown and torch.equal(bits(got), bits(self._shown[name]))
            ):
                continue
            if (tolerance := self._tolerance_of(name, got)) is None:
                raise KernelFault(f"{name} must match byte for byte")
            got = blanked(got, self.problem.ignored(name))
            if dtype_name(got.dtype) not in FLOAT_DTYPES:
                got = _in_float64(name, got.cpu(), expected.cpu())
            ratio = judge({name: got}, _pieces(name, expected.cpu()), tolerance)
            self.error_ratio = max(self.error_ratio, ratio)
        self._keep(outputs)

    def _tolerance_of(self, name: str, tensor: Tensor) -> Tolerance | None:
        manifest = self.problem.manifest
        own = manifest.buffers[name].tolerance
        # A tolerance meant for values must not pass an index that is nearly right.
        return (self.tolerance or own or manifest.tolerance) if tensor.is_floating_point() else own


def replay_of(
    manifest: Manifest,
    function: Callable[..., Any],
    device: Device,
    tolerance: Tolerance | None,
    require_memory: Callable[[int], None],
    own_op: Op | None = None,
) -> Replay:
    case = manifest.case
    problem: SavedProblem
    if case:
        problem = saved_case(manifest, own_op or registry().op(case.op), case, device)
    else:
        problem = dumped_problem(manifest, device)
    if reason := misfit(function, problem.op):
        raise UsageError(f"{manifest.path}: the kernel has the wrong parameters: {reason}")
    require_memory(problem.bytes_needed())
    # Now, so that a bad file is never taken for a crash of the kernel.
    problem.values(manifest.draw)
    if not case:
        return DumpReplay(problem, function, tolerance)
    replay = CaseReplay(problem, function, tolerance or manifest.tolerance)
    try:
        judge(replay._wanted, problem.expected(manifest.draw, replay._wanted), None)
    except KernelFault as mismatch:
        raise UsageError(
            f"{manifest.path}: the saved outputs are not what {case.op} gives "
            f"for the saved inputs: {mismatch}"
        ) from None
    return replay


def _in_float64(name: str, got: Tensor, expected: Tensor) -> Tensor:
    """Unless that would round away a difference between two integers."""
    wide = got.double()
    if got.dtype in (torch.int64, torch.uint64):
        rounded = torch.maximum(wide.abs(), expected.double().abs()) >= 2**53
        if (rounded & (bits(got) != bits(expected))).any():
            raise KernelFault(f"{name} must match exactly from 2^53 on, whatever its tolerance")
    return wide


def _pieces(name: str, expected: Tensor) -> Iterator[Piece]:
    if not expected.dim():
        yield name, 0, Estimate(expected.double())
        return
    step = max(1, _PIECE_ELEMENTS // expected[0].numel())
    for first in range(0, len(expected), step):
        yield name, first, Estimate(expected[first : first + step].double())
