"""What the entries of a known-failures file met, in words."""

from collections.abc import Iterable, Sequence

from hwbench.report.text import more
from hwbench.results.records import KnownEntry

_UNMATCHED_NAMED = 5


def state(entry: KnownEntry) -> str:
    if not entry.matched:
        return "matches nothing in this run"
    # What it is there for may be the compiler's refusal.
    doubt = ", though not compiled" * bool(entry.uncompiled)
    if entry.passed == entry.matched:
        return f"now passes{doubt or ': remove it'}"
    if entry.passing or (entry.passed and not entry.excused):
        example = f", such as {entry.passing[0]}" if entry.passing else ""
        advice = doubt or (": narrow it" if entry.excused else ": remove it")
        return f"passes {entry.passed} of its {entry.matched} results{example}{advice}"
    if not entry.excused:
        return "matches no result that failed as it says"
    return f"covers {entry.excused} failure{'s' * (entry.excused > 1)}"


def is_current(entry: KnownEntry) -> bool:
    return bool(entry.excused) and not entry.passing


def outdated(entries: Sequence[KnownEntry]) -> list[str]:
    """A sentence for each entry that needs a look, and one for all that match nothing."""
    said = [
        f"{entry.place}: the known failure {entry.case} {state(entry)}"
        for entry in entries
        if entry.matched and not is_current(entry)
    ]
    if unmatched := [f"{entry.case} ({entry.place})" for entry in entries if not entry.matched]:
        named = ", ".join(unmatched[:_UNMATCHED_NAMED]) + more(len(unmatched[_UNMATCHED_NAMED:]))
        said.append(f"known failures that match nothing in this run: {named}")
    return said


def added_up(entries: Iterable[KnownEntry]) -> list[KnownEntry]:
    """Of several runs or tests that share a file."""
    totals: dict[tuple[str, str], KnownEntry] = {}
    for entry in entries:
        blank = KnownEntry(place=entry.place, case=entry.case, reason=entry.reason)
        total = totals.setdefault((entry.place, entry.case), blank)
        total.matched += entry.matched
        total.excused += entry.excused
        total.passed += entry.passed
        total.uncompiled += entry.uncompiled
        total.passing += entry.passing
    return list(totals.values())
