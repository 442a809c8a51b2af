"""`hwbench list`, `doctor` and `selftest`."""

from collections import defaultdict
from collections.abc import Sequence

from rich.text import Text

from hwbench.cli.doctor import findings
from hwbench.core.errors import unknown
from hwbench.core.settings import Settings
from hwbench.core.suites import SUITES
from hwbench.plan.catalogue import OwnOps
from hwbench.plan.selection import Selection
from hwbench.plugins.registry import registry
from hwbench.report.terminal.output import line, plain, table

_KINDS = ("ops", "backends", "kernels", "cases")


def show_list(
    kind: str,
    backend: str | None,
    ops: Sequence[str],
    suites: Sequence[str],
    own: OwnOps | None = None,
) -> None:
    if kind not in _KINDS:
        raise unknown("list", kind, _KINDS)
    backends = [registry().backend(backend)] if backend else list(registry().backends.values())
    if kind == "backends":
        table(
            ["backend", "runs", "simulates"],
            ([b.name, ", ".join(b.languages), ", ".join(b.targets)] for b in backends),
        )
    elif kind == "ops":
        selection = Selection(ops, own=own)
        for op in map(selection.catalogue.op, selection.ops):
            line(
                f"{op.name}({', '.join(op.argument_names)}) -> {', '.join(op.output_names)}", "bold"
            )
            line(f"  {op.summary}")
            line(f"  parameters: {', '.join([*op.sizes, *op.all_options])}")
    elif kind == "kernels":
        names: dict[tuple[str, str], list[str]] = defaultdict(list)
        for found in backends:
            for kernel in registry().kernels(found):
                mark = "*" if kernel.simulated and found.targets else ""
                names[kernel.op, found.name].append(kernel.name + mark)
        table(
            ["op", *(found.name for found in backends)],
            ([op, *(" ".join(names[op, b.name]) for b in backends)] for op in Selection(ops).ops),
        )
        line("* also runs in --mode sim", "dim")
    else:
        selection = Selection(ops, suites=suites, own=own)
        for name in selection.ops:
            for case in selection.cases_of(name, SUITES):
                line(case.id)
    for name, problem in registry().problems.items():
        line(f"{name} is broken: {problem}", "yellow", stderr=True)


def show_doctor() -> None:
    rows: list[list[str | Text]] = [
        [name, part, plain("ok", "green") if works else plain("no", "yellow"), detail]
        for name, backend in registry().backends.items()
        for part, works, detail in findings(backend)
    ]
    rows.append(["", "ops", plain("ok", "green"), ", ".join(registry().ops)])
    rows += [["", name, plain("broken", "red"), why] for name, why in registry().problems.items()]
    table(["backend", "part", "state", "details"], rows)


def show_selftest(settings: Settings, ops: Sequence[str], seeds: int) -> bool:
    """Whether every op is sound."""
    selection = Selection(ops)
    from hwbench.runner.selftest import selftest

    sound = True
    for name in selection.ops:
        outcome = selftest(registry().op(name), settings, range(seeds))
        killed = sum(case is not None for case in outcome.killed_by.values())
        accepted = sum(why is None for why in outcome.false_alarms.values())
        line(
            f"{name}: {killed}/{len(outcome.killed_by)} mutants killed, "
            f"{accepted}/{len(outcome.false_alarms)} honest variants accepted "
            f"(largest err/bound {outcome.largest_ratio:.2f})",
            "bold red" if outcome.complaints else "bold green",
        )
        for mutant, case in outcome.killed_by.items():
            if case:
                line(f"  killed {mutant}: {case}")
        for variant, why in outcome.false_alarms.items():
            if not why:
                line(f"  accepted {variant}")
        for complaint in outcome.complaints:
            line(f"  {complaint}", "red")
        sound &= not outcome.complaints
    return sound
