from pathlib import Path

import hwbench

PACKAGE = Path(__file__).parents[1]
KNOWN = PACKAGE / "known-failures.yaml"

test_conformance = hwbench.conformance(backend="opencl", known_failures=KNOWN)

test_a_triton_kernel_in_simulation = hwbench.conformance(
    backend="opencl",
    mode="sim",
    kernel=f"{PACKAGE.parent / 'my_softmax.py'}:softmax",
    suite="smoke",
    known_failures=KNOWN,
)
