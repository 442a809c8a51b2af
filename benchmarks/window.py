"""The fused swin_stage beside torch.compile: `python benchmarks/window.py` on an NVIDIA GPU.

Every side is first judged by `hwbench run`. They are then timed in turns, from a cold cache.
"""

import hwbench
from turns import calls_of, median_times, print_device, print_header, print_row

# Ours is built first: torch.compile may switch Triton to torch's own ptxas for the whole process.
KERNELS = ("triton", "torch-compile", "torch")


def main() -> None:
    report = hwbench.run(
        backend="cuda", op="swin_stage", suite="models", kernel=KERNELS, test="precision"
    )
    assert {result.status for result in report.results} == {"passed"}
    print_device()
    print_header("Case", *KERNELS, "torch-compile / triton")
    for case in dict.fromkeys(result.case for result in report.results):
        times = median_times(calls_of(case, KERNELS, hwbench.open_backend("cuda").arguments(case)))
        cells = [f"{times[name]:.1f}" for name in KERNELS]
        print_row(f"`{case}`", *cells, f"{times['torch-compile'] / times['triton']:.2f}×")


if __name__ == "__main__":
    main()
