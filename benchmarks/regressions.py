"""Does `hwbench compare` cry wolf, and does it find a real slowdown?

    python benchmarks/regressions.py FOLDER

It repeats a suite and compares every repeat with every other. It then runs a kernel before and
after an edit that gives it 10% more work. Runs that FOLDER already holds are not made again.
"""

import argparse
import sys
from collections import Counter
from contextlib import chdir
from itertools import permutations
from pathlib import Path
from typing import Any

import hwbench
from hwbench.cli.app import DEFAULT_THRESHOLD_PERCENT
from hwbench.compare.outcome import Comparison
from hwbench.compare.sides import match_files

# It computes the same softmax again and again, so the work grows exactly with the count.
KERNEL = """\
def softmax(x):
    for _ in range({edited} if x.shape[1] in {slowed} else 10):
        y = x.softmax(-1)
    return y
"""
SLOWED, UNTOUCHED = (1024, 4096, 16384), (512, 768, 1536, 2048, 3072, 6144, 8192)
VERDICTS = ("slower", "faster", "inconclusive", "same")


def run_once(file: Path, **options: Any) -> Path:
    if not file.exists():
        print(f"making {file.name}", file=sys.stderr, flush=True)
        hwbench.run(json=file, **options)
    return file


def compared(old: Path, new: Path) -> Comparison:
    return Comparison(match_files([old, new], (), ()), DEFAULT_THRESHOLD_PERCENT)


def planted(folder: Path, backend: str | None, elements: int) -> Comparison:
    cases = [f"softmax[rows={max(1, elements // n)},cols={n}]" for n in SLOWED + UNTOUCHED]
    files = []
    with chdir(folder):
        for name, passes in (("before", 10), ("after", 11)):
            Path("planted.py").write_text(KERNEL.format(edited=passes, slowed=SLOWED))
            file = folder / f"planted-{name}.json"
            files.append(run_once(file, backend=backend, kernel="planted.py:softmax", case=cases))
    return compared(*files)


def print_row(name: str, verdicts: list[str], target: str, met: bool) -> None:
    counts = Counter(verdicts)
    cells = " | ".join(str(counts[verdict]) for verdict in VERDICTS)
    print(f"| {name} | {cells} | {target}: {'met' if met else 'MISSED'} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backend")
    parser.add_argument("--suite", default="models")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--elements", type=int, default=1 << 24, help="in each planted case")
    given = parser.parse_args()
    folder = given.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    edit = planted(folder, given.backend, given.elements)
    files = [
        run_once(folder / f"repeat-{count + 1}.json", backend=given.backend, suite=given.suite)
        for count in range(given.repeats)
    ]
    repeats = [compared(old, new) for old, new in permutations(files, 2)]

    print(f"{edit.matching.new.report.environment.device}\n")
    print(f"| Comparison | {' | '.join(VERDICTS)} | Target |\n{'|---' * 6}|")
    unchanged = [timed for repeat in repeats for timed in repeat.timed]
    print_row(
        f"{given.repeats} repeats of `{given.suite}`, all {len(repeats)} ordered pairs",
        [timed.change.verdict for timed in unchanged],
        "no regression",
        bool(unchanged) and not any(repeat.exit_status for repeat in repeats),
    )
    slowed = [t for t in edit.timed if any(f"cols={n}," in t.new.case for n in SLOWED)]
    found: list[str] = [timed.change.verdict for timed in slowed]
    moves = ", ".join(f"{timed.change.ratio - 1:+.1%}" for timed in slowed)
    print_row(f"10% more work ({moves})", found, "all slower", found == ["slower"] * len(SLOWED))
    others: list[str] = [timed.change.verdict for timed in edit.timed if timed not in slowed]
    print_row("Untouched cases beside them", others, "none slower", "slower" not in others)
    past = sum(timed.change.ratio > 1 + DEFAULT_THRESHOLD_PERCENT / 100 for timed in unchanged)
    print(
        f"\nA bare threshold on the medians would have called {past} of the repeats' times slower."
    )


if __name__ == "__main__":
    main()
