"""Tests the judge itself: each op's mutants must fail, and its honest variants must pass."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from hwbench.core.case import Case
from hwbench.core.op import Op
from hwbench.core.settings import Settings
from hwbench.core.suites import suite_cases
from hwbench.results.records import Result
from hwbench.worker.bench import Bench

LEAST_MUTANTS = 4
LEAST_VARIANTS = 2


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
        if len(self.op.mutants) < LEAST_MUTANTS or len(self.op.variants) < LEAST_VARIANTS:
            found.append(f"an op needs {LEAST_MUTANTS} mutants and {LEAST_VARIANTS} variants")
        return found


def selftest(op: Op, settings: Settings, seeds: Iterable[int]) -> SelfTest:
    outcome = SelfTest(op, false_alarms=dict.fromkeys(variant.__name__ for variant in op.variants))
    cases = suite_cases(op, "smoke") + suite_cases(op, "edge")
    for seed in seeds:
        bench = Bench(replace(settings, seed=seed))
        functions: list[Callable[..., Any]] = [*op.mutants, *op.variants]
        bench.functions.update({(op.name, function.__name__): function for function in functions})
        alive = [mutant.__name__ for mutant in op.mutants]
        # The case that killed a mutant on the first seed nearly always does so again.
        likely_killers = {name: case for name, case in outcome.killed_by.items() if case}
        never_passed = set(outcome.false_alarms)
        for case in cases:
            for name in list(alive):
                if likely_killers.get(name, case.id) == case.id and _kills(bench, case, name):
                    alive.remove(name)
                    outcome.killed_by.setdefault(name, case.id)
            for name in outcome.false_alarms:
                result = bench.evaluate(case, name, timed=False)
                _note_variant(outcome, result, seed)
                if result.status == "passed":
                    never_passed.discard(name)
        for name in alive:
            if name not in likely_killers or not any(_kills(bench, case, name) for case in cases):
                outcome.killed_by[name] = None
        for name in never_passed:
            outcome.false_alarms[name] = outcome.false_alarms[name] or "it passed no case"
    return outcome


def _kills(bench: Bench, case: Case, mutant: str) -> bool:
    """A mutant that crashes says nothing about the bound, so only `failed` counts."""
    return bench.evaluate(case, mutant, timed=False).status == "failed"


def _note_variant(outcome: SelfTest, result: Result, seed: int) -> None:
    if result.status == "passed":
        outcome.largest_ratio = max(outcome.largest_ratio, result.error_ratio or 0.0)
    elif result.status in ("failed", "crashed") and not outcome.false_alarms[result.kernel]:
        outcome.false_alarms[result.kernel] = (
            f"{result.status} on {result.case} with seed {seed}: {result.reason}"
        )
