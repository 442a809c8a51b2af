"""What the user named: ops, cases, suites, kernels, problems and files of weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hwbench.core.case import Case
from hwbench.core.errors import UsageError, unknown
from hwbench.core.op import Op
from hwbench.core.parameters import make_case, read_parameters
from hwbench.core.suites import SUITES, suite_cases
from hwbench.plan.cases import op_named_in, parse_case
from hwbench.plan.catalogue import Catalogue, OwnOps
from hwbench.plan.known_failures import KnownFailures
from hwbench.plan.problem_set import ProblemSet
from hwbench.plan.suite_file import PlannedCase, read_suite
from hwbench.plan.user_ops.op import HOST_PARAMETERS, UserOp
from hwbench.plugins.registry import registry
from hwbench.results.records import ModelWeights

Names = str | Sequence[str]
Room = Callable[[], int] | None
"""How many elements a problem may hold on the device. With None, nothing is scaled down."""


class Selection:
    """What the user named. Creating it checks every name that needs no device."""

    def __init__(
        self,
        ops: str | Op | Sequence[str | Op] = (),
        cases: Names = (),
        suites: Names = (),
        kernels: Names = (),
        gguf: Names = (),
        paired: bool = False,
        own: OwnOps | None = None,
        tf32: bool = False,
        known_failures: Names = (),
    ) -> None:
        self.own, self.tf32 = own or OwnOps(), tf32
        self.catalogue = Catalogue(self.own.settings)
        self.known = KnownFailures(listed(known_failures), self.catalogue)
        self.suites = listed(suites)
        self.kernels = listed(kernels)
        self.notes: list[str] = []
        """What the files hold that cannot be checked, and need not be."""
        self.gaps: dict[str, None] = {}
        """What was asked for, and cannot be checked."""
        self.problem_set: list[str] = []
        self.solutions: dict[str, list[str]] = {}
        given = list(ops) if isinstance(ops, list | tuple) else [] if ops is None else [ops]
        names = listed([self.catalogue.add(op) if isinstance(op, Op) else op for op in given])
        self._defined = self._add_own(names, [op_named_in(text) for text in listed(cases)])
        self.named_ops = [self.catalogue.op(name).name for name in names]
        self.cases = [parse_case(text, None, self.catalogue.op) for text in listed(cases)]
        if paired and len(self.kernels) != 2:
            raise UsageError("--bitwise compares two different kernels: give --kernel twice")
        for case in self.cases:
            if self.named_ops and case.op not in self.named_ops:
                raise UsageError(f"{case.id} is not a case of --op {' or '.join(self.named_ops)}")
        self._from_files: list[PlannedCase] = []
        for suite in self.suites:
            if suite.lower().endswith((".yaml", ".yml")):
                self._from_files += read_suite(Path(suite).expanduser(), self.catalogue)
            elif suite not in SUITES:
                raise unknown("suite", suite, [*SUITES, "FILE.yaml"])
        self.gguf = listed(gguf)
        self.models: list[ModelWeights] = []
        self.weight_files: list[Path] = []
        if self.gguf:
            self._add_weights()

        self.chosen_ops = list(
            dict.fromkeys(self.named_ops or [case.op for case in self.cases] or self._defined)
        )
        """The ops that the user asked for by name, and which therefore must be checked."""
        in_files = [] if self.named_ops else [request.case.op for request in self._from_files]
        self.ops = list(dict.fromkeys(self.chosen_ops + in_files))
        if not self.ops or (not self.chosen_ops and set(self.suites) & set(SUITES)):
            self.ops = list(registry().ops)

    def _add_own(self, ops: Sequence[str], of_cases: Sequence[str]) -> list[str]:
        """The ops that --reference and --problem define."""
        own = self.own
        defined = [own.add_reference(self.catalogue, ops, of_cases)] if own.reference else []
        if own.problems:
            problems = ProblemSet(own.problems, self.kernels, [*ops, *of_cases])
            defined += problems.add_to(self.catalogue)
            self.problem_set, self.solutions = list(problems.origins), problems.solutions
            self.notes += problems.notes
            self.gaps |= dict.fromkeys(problems.gaps)
        known = {name for op in defined for name in self.catalogue.op(op).defaults}
        for name in own.sizes.keys() - known:
            raise unknown("size", name, sorted(known - set(HOST_PARAMETERS)))
        return defined

    def files(self) -> list[str]:
        """Those that define the user's ops."""
        functions = (name for origin in self.catalogue.origins.values() for name in origin.code())
        return [name.rpartition(":")[0] for name in functions]

    def _add_weights(self) -> None:
        from hwbench.plan.gguf_models import ModelPlan

        able = {name: op for name, op in registry().ops.items() if op.from_gguf}
        ops = [op for name, op in able.items() if name in (self.named_ops or able)]
        if not ops:
            raise UsageError(f"--gguf is for these ops only: {', '.join(able) or 'none'}")
        # Several of the files may be parts of one model.
        plans = (ModelPlan(file, ops, self._as_run) for file in self.gguf)
        found = {plan.paths[0]: plan for plan in plans}
        for plan in found.values():
            self.notes += plan.notes
            self.models.append(plan.weights)
            self.weight_files += plan.paths
            self._from_files += map(PlannedCase, plan.cases)
        if not any(plan.cases for plan in found.values()):
            raise UsageError("; ".join(self.notes))

    def requests(
        self, op: str, default_suites: Sequence[str], room: Room = None
    ) -> Iterator[PlannedCase]:
        definition = self.catalogue.op(op)
        for request in self._requests(definition, default_suites, room):
            yield replace(request, case=self._as_run(request.case))

    def _as_run(self, case: Case) -> Case:
        op = self.catalogue.op(case.op)
        if self.tf32 and (case["dtype"] == "float32" or len(op.choices("dtype")) == 1):
            return make_case(op, {**case.parameters, "tf32": True})
        return case

    def _requests(self, op: Op, default_suites: Sequence[str], room: Room) -> Iterator[PlannedCase]:
        named = [PlannedCase(case, named=True) for case in self.cases if case.op == op.name]
        yield from named
        from_files = [request for request in self._from_files if request.case.op == op.name]
        yield from from_files
        for suite in self.suites or (() if named or from_files else default_suites):
            if suite == "smoke" and op.name in self._defined and isinstance(op, UserOp):
                yield from self._stated(op, room)
            else:
                yield from (PlannedCase(case, suite != "edge") for case in suite_cases(op, suite))

    def _stated(self, op: UserOp, room: Room) -> Iterator[PlannedCase]:
        """The cases that its author gave, with --size, and scaled down if they have to be."""
        sizes = read_parameters(op, {n: s for n, s in self.own.sizes.items() if n in op.defaults})
        for given in op.suites["smoke"]:
            stated = {**given, **sizes}
            fitting = stated
            if room and op.samples.function.is_built:
                fitting = {**stated, **op.samples.scaled(stated, room(), pinned=sizes)}
            try:
                case = make_case(op, fitting)
            except UsageError as error:
                if len(self.problem_set) < 2 and len(op.samples.function.stated_cases()) < 2:
                    raise
                self.gaps[f"not checked: {error}"] = None
                continue
            was = {**op.defaults, **stated}
            larger = ", ".join(f"{n}={was[n]}" for n in op.sizes if was[n] != case[n])
            as_made = "values" not in given
            yield PlannedCase(case, as_made, stated=as_made, scaled_from=larger or None)

    def cases_of(self, op: str, default_suites: Sequence[str]) -> list[Case]:
        return list(dict.fromkeys(request.case for request in self.requests(op, default_suites)))


def listed(names: Any) -> list[str]:
    """One name or several, each once."""
    if names is None:
        return []
    given: list[Any] = list(names) if isinstance(names, list | tuple) else [names]
    given = [str(name) if isinstance(name, Path) else name for name in given]
    if not all(isinstance(name, str) for name in given):
        raise UsageError("names must be strings: to check a function itself, use hwbench.check")
    return list(dict.fromkeys(given))
