"""Does `hwbench compare` cry wolf, and does it find a real slowdown?

    python benchmarks/regressions.py FOLDER

It repeats a suite and compares every repeat with every other. It then runs a kernel before and
after an edit that gives it 10% more work. Runs that FOLDER already holds are not made again.
"""

import argparse
import re
import subprocess
import sys
from collections import Counter
from contextlib import chdir
from itertools import permutations
from pathlib import Path
from typing import Any

import hwbench
from turns import print_header, print_row

# It computes the same softmax again and again, so the work grows exactly with the count.
KERNEL = """\
def softmax(x):
    for _ in range({edited} if x.shape[1] in {slowed} else 10):
        y = x.softmax(-1)
    return y
"""
SLOWED, UNTOUCHED = (1024, 4096, 16384), (512, 768, 1536, 2048, 3072, 6144, 8192)
VERDICTS = ("slower", "faster", "inconclusive", "same")
THRESHOLD = 1.05


def run_once(file: Path, **options: Any) -> Path:
    if not file.exists():
        print(f"making {file.name}", file=sys.stderr, flush=True)
        hwbench.run(json=file, **options)
    return file


def verdicts(old: Path, new: Path) -> Counter[str]:
    """From the last line of `hwbench compare`."""
    command = [sys.executable, "-m", "hwbench", "compare", str(old), str(new)]
    summary = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()[-1]
    found = re.findall(rf"(\d+) ({'|'.join(VERDICTS)})", summary)
    assert found, summary
    return Counter({verdict: int(count) for count, verdict in found})


def past_a_bare_threshold(old: Path, new: Path) -> int:
    reports = (hwbench.Report.model_validate_json(file.read_bytes()) for file in (old, new))
    before, after = (
        {(r.case, r.kernel): r.timing.median_us for r in report.results if r.timing}
        for report in reports
    )
    return sum(after[key] > THRESHOLD * before[key] for key in before.keys() & after.keys())


def planted(folder: Path, backend: str | None, elements: int) -> Counter[str]:
    cases = [f"softmax[rows={max(1, elements // n)},cols={n}]" for n in SLOWED + UNTOUCHED]
    files = []
    with chdir(folder):
        for name, passes in (("before", 10), ("after", 11)):
            Path("planted.py").write_text(KERNEL.format(edited=passes, slowed=SLOWED))
            file = folder / f"planted-{name}.json"
            files.append(run_once(file, backend=backend, kernel="planted.py:softmax", case=cases))
    return verdicts(*files)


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
    pairs = list(permutations(files, 2))
    repeats = sum((verdicts(*pair) for pair in pairs), Counter[str]())

    print_header("Comparison", *VERDICTS)
    for title, counts in (
        (f"{given.repeats} repeats of `{given.suite}`, in all {len(pairs)} ordered pairs", repeats),
        (f"{len(SLOWED)} cases given 10% more work, beside {len(UNTOUCHED)} untouched", edit),
    ):
        print_row(title, *(counts[verdict] for verdict in VERDICTS))
    past = sum(past_a_bare_threshold(*pair) for pair in pairs)
    print(
        f"\nA bare threshold on the medians would have called {past} of the repeats' times slower."
    )


if __name__ == "__main__":
    main()
