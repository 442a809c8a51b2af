"""The CUDA C++ kernels beside their peers: `python benchmarks/kernels.py` on an NVIDIA GPU.

Every side is first judged by `hwbench run`. They are then timed in turns, from a cold cache.
"""

import hwbench
from turns import calls_of, median_times, print_device, print_header, print_row, require_passes

KERNELS = ("cuda", "triton", "torch-compile", "torch")
PEERS = {
    "sum_lstm[batch=32,dim=4096,dtype=float16]": "torch-compile",
    "sum_lstm[batch=4096,dim=4096,dtype=float16]": "torch-compile",
    "rms_norm[rows=8192,cols=4096,dtype=bfloat16]": "copy",
}


def measure(case: str) -> dict[str, float]:
    arguments = hwbench.open_backend("cuda").arguments(case)
    sides = calls_of(case, KERNELS, arguments)
    if PEERS[case] != "copy":
        return median_times(sides)
    times = median_times({**sides, "clone": arguments["x"].clone, "negate": arguments["x"].neg})
    # The faster of the driver's copy and an element-wise kernel.
    return {**times, "copy": min(times["clone"], times["negate"])}


def main() -> None:
    require_passes(list(PEERS), KERNELS)
    print_device()
    print_header("Case", *KERNELS, "copy", "Peer / cuda")
    for case, peer in PEERS.items():
        times = measure(case)
        cells = [f"{times[name]:.2f}" if name in times else "" for name in (*KERNELS, "copy")]
        print_row(f"`{case}`", *cells, f"{peer}: {times[peer] / times['cuda']:.2f}×")


if __name__ == "__main__":
    main()
