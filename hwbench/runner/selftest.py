"""Tests the judge itself: each op's mutants must fail, and its honest variants must pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from hwbench.core.case import Case
from hwbench.core.device import Device, host_judged_as
from hwbench.core.errors import KernelCrash, KernelFault
from hwbench.core.external import ExternalDevice
from hwbench.core.op import Op
from hwbench.core.phases import KERNEL_OUTCOMES, Phase, phase
from hwbench.core.settings import Settings
from hwbench.core.suites import suite_cases
from hwbench.plan.user_ops.op import UserOp
from hwbench.plugins.opening import open_device
from hwbench.verify.problem import Problem
from hwbench.verify.trial import Trial

LEAST_MUTANTS = 4
LEAST_VARIANTS = 2

Function = Callable[..., Any]


@dataclass
class SelfTest:
    op: Op
    killed_by: dict[str, str | None] = field(default_factory=dict)
    """For each mutant, the first case that it failed, or None if it survived any seed."""
    false_alarms: dict[str, str | None] = field(default_factory=dict)
    """For each variant, why it was not accepted, or None."""
    largest_ratio: float = 0.0

    @property
    def complaints(self) -> list[str]:
        found = [f"mutant {name} survived" for name, case in self.killed_by.items() if not case]
        found += [f"variant {name}: {why}" for name, why in self.false_alarms.items() if why]
        too_few = len(self.op.mutants) < LEAST_MUTANTS or len(self.op.variants) < LEAST_VARIANTS
        if too_few and not isinstance(self.op, UserOp):
            found.append(f"an op needs {LEAST_MUTANTS} mutants and {LEAST_VARIANTS} variants")
        return found


def selftest(op: Op, settings: Settings, seeds: Iterable[int]) -> SelfTest:
    outcome = SelfTest(op, false_alarms=dict.fromkeys(variant.__name__ for variant in op.variants))
    cases, (_, device) = suite_cases(op, "smoke") + suite_cases(op, "edge"), open_device(settings)
    if isinstance(device, ExternalDevice):
        device = host_judged_as(device)
    with phase(Phase.JUDGE):
        for turn, seed in enumerate(seeds):
            _try_seed(outcome, cases, seed, device, is_first=turn == 0)
    return outcome


def _try_seed(
    outcome: SelfTest, cases: Sequence[Case], seed: int, device: Device, is_first: bool
) -> None:
    """One problem, with its inputs and its reference, serves every mutant and variant."""
    op = outcome.op
    alive, never_passed = list(op.mutants), set(outcome.false_alarms)

    def attack(problem: Problem, mutants: Iterable[Function]) -> None:
        for mutant in list(mutants):
            # A mutant that crashes says nothing about the bound.
            if isinstance(_verified(problem, mutant), KernelFault):
                alive.remove(mutant)
                outcome.killed_by.setdefault(mutant.__name__, problem.case.id)

    for problem in _problems(op, cases, seed, device):
        if is_first:
            attack(problem, (m for m in alive if _judged(problem, m, draws=[0]) is None))
        else:
            # The case that killed a mutant on the first seed nearly always does so again.
            attack(problem, (m for m in alive if outcome.killed_by[m.__name__] == problem.case.id))
        for variant in op.variants:
            if _accepts(outcome, problem, variant, values_only=not (is_first or op.random_input)):
                never_passed.discard(variant.__name__)
    # What is left may need another case, or a check that looks at more than values.
    for problem in takewhile(lambda _: alive, _problems(op, cases, seed, device)):
        attack(problem, alive)
    outcome.killed_by.update(dict.fromkeys(mutant.__name__ for mutant in alive))
    for name in never_passed:
        outcome.false_alarms[name] = outcome.false_alarms[name] or "it passed no case"


def _problems(op: Op, cases: Sequence[Case], seed: int, device: Device) -> Iterator[Problem]:
    free = device.free_bytes()
    problems = (Problem(op, case, seed, device) for case in cases)
    return (problem for problem in problems if problem.bytes_needed() <= free)


def _accepts(outcome: SelfTest, problem: Problem, variant: Function, values_only: bool) -> bool:
    """Guard bands, poison and repeated calls show the same on each seed, and one seed has them."""
    ratio = _judged(problem, variant, draws=[0, 1]) if values_only else None
    verdict = _verified(problem, variant) if ratio is None else ratio
    if isinstance(verdict, float):
        outcome.largest_ratio = max(outcome.largest_ratio, verdict)
    elif isinstance(verdict, KernelFault | KernelCrash):
        status = "failed" if isinstance(verdict, KernelFault) else "crashed"
        alarm = f"{status} on {problem.case.id} with seed {problem.seed}: {verdict}"
        outcome.false_alarms[variant.__name__] = outcome.false_alarms[variant.__name__] or alarm
    return isinstance(verdict, float)


def _verified(problem: Problem, function: Function) -> float | Exception:
    """Its largest error over the bound in all of a run's checks, or why it did not pass."""
    try:
        trial = Trial(problem, function)
        trial.verify()
    except KERNEL_OUTCOMES as outcome:
        return outcome.with_traceback(None)
    return trial.error_ratio


def _judged(problem: Problem, function: Function, draws: Sequence[int]) -> float | None:
    """The same from the outputs of one plain call a draw, or None if they did not pass."""
    try:
        trial = Trial(problem, function)
        for draw in draws:
            trial.load(draw)
            with trial.running():
                returned = trial.call()
                problem.device.synchronize()
            trial.accept(trial.outputs_of(returned))
    except KERNEL_OUTCOMES:
        return None
    return trial.error_ratio
