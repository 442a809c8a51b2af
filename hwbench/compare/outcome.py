"""Everything that a comparison finds: times, statuses, and reasons for doubt."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from hwbench.compare.changes import Change, changes
from hwbench.compare.sides import Matching, Pair
from hwbench.core.errors import UsageError
from hwbench.results.records import BAD_STATUSES, Result


@dataclass(frozen=True)
class Timed:
    old: Result
    new: Result
    change: Change


def _newly_fails(old: Result, new: Result) -> bool:
    """Listing a case that passed does not undo its regression."""
    if old.status == "passed":
        return new.status in BAD_STATUSES
    # A known failure that now ends in another way, which its entry does not cover.
    got_worse = bool(old.known_failure) and old.status != new.status
    return new.fails_the_run and (old.status not in BAD_STATUSES or got_worse)


class Comparison:
    def __init__(self, matching: Matching, threshold_percent: float) -> None:
        if not 0 <= threshold_percent < math.inf:
            raise UsageError(f"the threshold is a percentage, 0 or more, not {threshold_percent}")
        self.matching, self.threshold_percent = matching, threshold_percent
        pairs = matching.pairs
        timed = [(old, new) for old, new in pairs if old.timing and new.timing]
        timings = [(old.timing, new.timing) for old, new in timed if old.timing and new.timing]
        found, self.drifts = changes(timings, self._controls(timed), threshold_percent / 100)
        self.timed = [Timed(*pair, change) for pair, change in zip(timed, found, strict=True)]
        self.changed = [(old, new) for old, new in pairs if old.status != new.status]
        self.new_failures = [new for old, new in pairs if _newly_fails(old, new)]
        self.new_failures += [result for result in matching.added if result.fails_the_run]
        self.old_failures = sum(
            old.status in BAD_STATUSES and new.status in BAD_STATUSES and not _newly_fails(old, new)
            for old, new in pairs
        )
        self.known_failures = sum(bool(result.known_failure) for result in matching.new.results)
        self.lost_passes = self._lost_passes()
        self.warnings = list(dict.fromkeys(self._warnings()))

    @property
    def exit_status(self) -> int:
        slower = any(timed.change.verdict == "slower" for timed in self.timed)
        if slower or self.new_failures:
            return 1
        return 2 if self.gap else 1 if self.lost_passes else 0

    @property
    def gap(self) -> str | None:
        """Why finding nothing wrong would be no pass."""
        new = self.matching.new
        if new.report.interrupted:
            return f"{new.name} is unfinished"
        if not any(result.is_checked for result in new.results):
            return f"nothing was checked in {new.name}"
        for before, now in self.matching.pairs:
            if before.timing and now.untimed:
                return f"{now.kernel} on {now.case} has lost its time in {new.name}: {now.untimed}"
        return next((f"in {new.name}, {gap}" for gap in new.report.all_gaps()), None)

    def _lost_passes(self) -> list[Result]:
        """The old passes that the new side does not check."""
        matching = self.matching
        lost = [old for old, new in matching.pairs if not new.is_checked]
        # An unfinished run has not reached them yet, and one kernel need not have another's ops.
        ops = {result.op for result in matching.new.results}
        if not matching.new.report.interrupted:
            lost += [r for r in matching.vanished if r.op in ops or not matching.across_kernels]
        return [result for result in lost if result.status == "passed"]

    def _controls(self, timed: list[Pair]) -> list[float]:
        """How the baseline moved beside the other kernels, where its code is unchanged."""
        ratios = {}
        for old, new in timed:
            before, now = (
                self.matching.old.report.device_of(old),
                self.matching.new.report.device_of(new),
            )
            same = (before.label, before.device, before.versions) == (
                now.label,
                now.device,
                now.versions,
            )
            if not same or old.is_baseline or new.is_baseline:
                continue
            assert old.timing and new.timing
            if (
                old.timing.baseline_us
                and new.timing.baseline_us
                and old.timing.cache == new.timing.cache
            ):
                ratios[new.case, new.device] = new.timing.baseline_us / old.timing.baseline_us
        return list(ratios.values())

    def _warnings(self) -> Iterator[str]:
        sides = self.matching.old, self.matching.new
        for side in sides:
            if side.report.interrupted:
                yield f"{side.name} is unfinished: some of its cases did not run"
        for old, new in self.matching.pairs:
            before, now = sides[0].report.device_of(old), sides[1].report.device_of(new)
            facts = {
                "device": (before.device, now.device),
                "mode": (old.mode, new.mode),
                "error bound": (old.bound, new.bound),
                "declared arithmetic": (before.arithmetic or "none", now.arithmetic or "none"),
                "seed": (sides[0].report.environment.seed, sides[1].report.environment.seed),
            }
            if before.device == now.device and not now.simulated:
                facts["device"] = (f"{before.label} of {before.host}", f"{now.label} of {now.host}")
            if old.timing and new.timing:
                facts["cache mode"] = (old.timing.cache, new.timing.cache)
                facts["timer"] = (old.timing.timer, new.timing.timer)
            elif old.status == new.status and (old.timing or new.timing):
                yield f"some results are timed only in {sides[bool(new.timing)].name}"
            if old.status == new.status and old.compiler_checked and new.passed_uncompiled:
                yield f"some passes are compiler-checked only in {sides[0].name}"
            for name in sorted(before.versions.keys() & now.versions.keys()):
                facts[f"{name} version"] = (before.versions[name], now.versions[name])
            for name, (first, second) in facts.items():
                if first != second:
                    yield f"the {name} differs: {first}, then {second}"
