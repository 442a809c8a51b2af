"""The CUDA C++ kernels beside their peers: `python benchmarks/kernels.py` on an NVIDIA GPU.

Every side is first judged as `hwbench run` would. They are then timed in turns, from a cold cache.
"""

from hwbench.core.settings import Settings
from hwbench.plan.cases import parse_case
from hwbench.plugins.registry import registry
from hwbench.timing.timers import Subject
from hwbench.verify.problem import Problem
from hwbench.verify.trial import Trial
from hwbench.worker.bench import Bench
from turns import judged, median_times

KERNELS = ("torch", "torch-compile", "triton", "cuda")
# The case, the peer, and the least ratio of the peer's time to ours.
TARGETS = [
    ("sum_lstm[batch=32,dim=4096,dtype=float16]", "torch-compile", 1.4),
    ("sum_lstm[batch=4096,dim=4096,dtype=float16]", "torch-compile", 1.2),
    ("rms_norm[rows=8192,cols=4096,dtype=bfloat16]", "copy", 1 / 1.05),
]


def measure(bench: Bench, case_id: str, with_copy: bool) -> dict[str, float]:
    case = parse_case(case_id)
    problem = Problem(registry().op(case.op), case, 0, bench.device)
    subjects = {name: judged(Trial(problem, bench.function(case.op, name))) for name in KERNELS}
    if with_copy:
        x = problem.values(1)["x"]
        subjects.update(clone=Subject(x.clone), negate=Subject(x.neg))
    times = dict(zip(subjects, median_times(bench.device, list(subjects.values())), strict=True))
    if with_copy:
        # The faster of the driver's copy and an element-wise kernel.
        times["copy"] = min(times["clone"], times["negate"])
    return times


def main() -> None:
    bench = Bench(Settings("cuda"))
    print(bench.device.name, bench.environment().versions, "\n")
    print(f"| Case | {' | '.join(KERNELS)} | copy | Peer / cuda | Target |")
    print("|---" * (len(KERNELS) + 4) + "|")
    for case_id, peer, target in TARGETS:
        times = measure(bench, case_id, with_copy=peer == "copy")
        cells = [f"{times[name]:.2f}" if name in times else "" for name in (*KERNELS, "copy")]
        ratio = times[peer] / times["cuda"]
        verdict = f"{target:.2f}×, {'met' if ratio >= target else 'MISSED'}"
        print(f"| `{case_id}` | {' | '.join(cells)} | {peer}: {ratio:.2f}× | {verdict} |")


if __name__ == "__main__":
    main()
