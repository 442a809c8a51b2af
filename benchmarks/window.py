"""The fused swin_stage beside torch.compile: `python benchmarks/window.py` on an NVIDIA GPU.

Every side is first judged as `hwbench run` would. They are then timed in turns, from a cold cache.
"""

from functools import partial
from statistics import median

from hwbench.bench import Bench
from hwbench.case import Case
from hwbench.plugins import registry
from hwbench.settings import Settings
from hwbench.suites import suite_cases
from hwbench.timing.sampler import Sampler
from hwbench.timing.timers import Subject
from hwbench.verdict.problem import Problem
from hwbench.verdict.trial import Trial

KERNELS = ("torch", "torch-compile", "triton")
REPEATS = 5
# The least ratio of torch.compile's time to ours.
TARGET = 2.0


def measure(bench: Bench, case: Case) -> dict[str, float]:
    problem = Problem(registry().op(case.op), case, 0, bench.device)
    trials = [Trial(problem, bench.function(case.op, name)) for name in KERNELS]
    for trial in trials:
        trial.verify()
    subjects = [Subject(trial.call, prepare=partial(trial.load, 1)) for trial in trials]
    sampler = Sampler(bench.device)
    runs = [sampler.measure(subjects) for _ in range(REPEATS)]
    assert len({timing.timer for run in runs for timing in run}) == 1
    return {name: median(run[at].median_us for run in runs) for at, name in enumerate(KERNELS)}


def main() -> None:
    bench = Bench(Settings("cuda"))
    print(bench.device.name, bench.environment().versions, "\n")
    print(f"| Case | {' | '.join(KERNELS)} | torch-compile / triton | Target |")
    print("|---" * (len(KERNELS) + 3) + "|")
    for case in suite_cases(registry().op("swin_stage"), "models"):
        times = measure(bench, case)
        cells = [f"{times[name]:.1f}" for name in KERNELS]
        ratio = times["torch-compile"] / times["triton"]
        verdict = f"{TARGET:.2f}×, {'met' if ratio >= TARGET else 'MISSED'}"
        print(f"| `{case.id}` | {' | '.join(cells)} | {ratio:.2f}× | {verdict} |")


if __name__ == "__main__":
    main()
