"""The fused swin_stage beside torch.compile: `python benchmarks/window.py` on an NVIDIA GPU.

Every side is first judged as `hwbench run` would. They are then timed in turns, from a cold cache.
"""

from hwbench.core.case import Case
from hwbench.core.settings import Settings
from hwbench.core.suites import suite_cases
from hwbench.plugins.registry import registry
from hwbench.verify.problem import Problem
from hwbench.verify.trial import Trial
from hwbench.worker.bench import Bench
from turns import judged, median_times

# Ours is built first: torch.compile may switch Triton to torch's own ptxas for the whole process.
KERNELS = ("triton", "torch", "torch-compile")
# The least ratio of torch.compile's time to ours.
TARGET = 2.0


def measure(bench: Bench, case: Case) -> dict[str, float]:
    problem = Problem(registry().op(case.op), case, 0, bench.device)
    subjects = [judged(Trial(problem, bench.function(case.op, name))) for name in KERNELS]
    return dict(zip(KERNELS, median_times(bench.device, subjects), strict=True))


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
