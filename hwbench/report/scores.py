"""A row for each of a set of problems, and fast_p: the share that is right and p times as fast."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from hwbench.report import text
from hwbench.report.overview import grouped
from hwbench.results.records import BAD_STATUSES, Report, Result

SCORE_HEADERS = ("problem", "verdict", "catches", "vs torch", "sizes")
_SPEEDUPS = (0.5, 1, 1.5, 2)


@dataclass(frozen=True)
class Score:
    problem: str
    verdict: str
    strongest: Result | None = None
    speedup: float | None = None
    scaled: bool = False
    uncompiled: bool = False

    @property
    def is_right(self) -> bool:
        return self.verdict == "passed"

    def cells(self) -> list[str]:
        caught = text.caught(self.strongest) if self.strongest else ""
        speedup = f"{self.speedup:.2f}×" if self.speedup else ""
        verdict = self.verdict + " (not compiled)" * self.uncompiled
        return [self.problem, verdict, caught, speedup, "scaled down" * self.scaled]


def problem_scores(report: Report) -> list[Score]:
    """A problem with several solutions scores as its best."""
    by_problem = grouped(report.results, lambda result: result.op)
    unjudged = {(error.case.partition("[")[0], error.kernel) for error in report.errors}
    scores = []
    for problem in report.environment.problem_set:
        by_kernel = grouped(by_problem.get(problem, ()), lambda result: result.kernel)
        own = [_score(problem, r, (problem, kernel) in unjudged) for kernel, r in by_kernel.items()]
        unsolved = Score(problem, "not checked")
        scores.append(max(own, key=lambda s: (s.is_right, s.speedup or 0), default=unsolved))
    return scores


def fast_p(scores: Sequence[Score]) -> str:
    """Over all the problems, as KernelBench counts it: one with no solution is not right."""
    right = [score for score in scores if score.is_right]
    shares = {0.0: len(right)}
    if any(score.speedup for score in right):
        shares |= {p: sum((score.speedup or 0) > p for score in right) for p in _SPEEDUPS}
    figures = ", ".join(f"fast_{p:g} {count / len(scores):.0%}" for p, count in shares.items())
    scaled = sum(score.scaled for score in scores)
    counts = {"scaled down": scaled, "not compiled": sum(score.uncompiled for score in right)}
    caveats = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    return f"{figures}, of {len(scores)} problems" + f" ({caveats})" * bool(caveats)


def _score(problem: str, results: Sequence[Result], has_error: bool) -> Score:
    scaled = any(result.scaled_from for result in results)
    if bad := [result.status for result in results if result.status in BAD_STATUSES]:
        return Score(problem, bad[0], scaled=scaled)
    if has_error or not all(result.is_checked for result in results if result.stated):
        return Score(problem, "not checked", scaled=scaled)
    passed = [result for result in results if result.is_checked]
    if all(result.also_passes for result in passed):
        return Score(problem, "shows nothing" if passed else "not checked", scaled=scaled)
    speedups = [r.timing.speedup for r in passed if r.timing and r.timing.speedup]
    strongest = min(passed, key=lambda result: result.smallest_error_caught or float("inf"))
    speedup = geometric_mean(speedups) if speedups else None
    uncompiled = any(result.passed_uncompiled for result in passed)
    return Score(problem, "passed", strongest, speedup, scaled, uncompiled)
