"""What the user asked for by name, and the run did not show. A run with a gap is no success."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from hwbench.plan.steps import Step
from hwbench.results.records import Result


def gaps(
    outcomes: Sequence[tuple[Step, Sequence[Result]]], ops: Sequence[str], own: Collection[str] = ()
) -> list[str]:
    """Of finished steps, each with its results. The user named `ops`, and holds `own` in memory."""
    results = [result for _, its in outcomes for result in its]
    found = [gap for step, its in outcomes if step.named for gap in _of_named_case(step, its)]
    for kernel in sorted({name for step, _ in outcomes for name in step.named_kernels}):
        found += _unless_checked(
            f"{kernel} took no case", [r for r in results if r.kernel == kernel]
        )
    for op in ops:
        found += _unless_checked(f"no case of {op} was checked", [r for r in results if r.op == op])
    # One case of a plugin's op may be trivial on purpose, such as a failure that was shrunk.
    whole = {step.case.op for step, _ in outcomes if step.origin or not step.named}
    filled = [result for step, its in outcomes if not step.is_empty for result in its]
    return found + _only_on_empty_tensors(outcomes) + _showing_nothing(filled, whole.union(own))


def _showing_nothing(results: Sequence[Result], ops: Collection[str]) -> list[str]:
    checked: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        if result.is_checked and result.op in ops:
            checked[result.op, result.kernel].append(result)
    found = []
    for (op, _), its in checked.items():
        if all(result.also_passes for result in its):
            stand_ins = "; or ".join(dict.fromkeys(str(result.also_passes) for result in its))
            found.append(f"{op} shows nothing: {stand_ins} would pass every case that was checked")
    return list(dict.fromkeys(found))


def _only_on_empty_tensors(outcomes: Sequence[tuple[Step, Sequence[Result]]]) -> list[str]:
    """A kernel that returns early on those, and declines all else, has computed nothing."""
    shown: dict[str, bool] = {}
    for step, results in outcomes:
        counts = step.named or not step.is_empty
        for result in (result for result in results if result.is_checked):
            shown[result.kernel] = counts or shown.get(result.kernel, False)
    return [f"{kernel} took only empty tensors" for kernel, any_ in shown.items() if not any_]


def _of_named_case(step: Step, results: Sequence[Result]) -> Iterator[str]:
    if not any(result.is_checked for result in results):
        why = results[0].reason if results else "this backend has no kernel for it"
        yield f"no kernel was checked on {step.case.id}: {why}"
    elif step.case.parameters.get("grad"):
        for result in results:
            if result.kernel in step.named_kernels and not result.is_checked:
                yield f"{result.kernel} was not checked on {result.case}: {result.reason}"


def _unless_checked(gap: str, results: Sequence[Result]) -> list[str]:
    if not results or any(result.is_checked for result in results):
        return []
    return [f"{gap}: {results[0].reason}"]
