"""Builds a Triton launch into a code object. It runs in the compiler's process."""

from collections.abc import Callable
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from hwbench_rocm.simulator.assembly import figures
from hwbench_rocm.targets import MOST_THREADS, Target


def build(warm_up: Callable[[Any], Any], name: str) -> dict[str, int]:
    target = Target(name)
    compiled = warm_up(GPUTarget("hip", name, target.lanes))
    try:
        found = figures(compiled.asm["amdgcn"], compiled.metadata.name)
        del found["most_threads"]
    except Exception as error:
        # The kernel compiled, so this must not count as its rejection.
        raise OSError(f"this Triton's assembly cannot be read: {error!r}") from None
    found["shared_bytes"] += compiled.metadata.shared
    # Triton finds these two only when it loads the code on a device.
    if (lds := found["shared_bytes"]) > target.lds_bytes:
        raise OutOfResources(lds, target.lds_bytes, "shared memory")
    if (threads := compiled.metadata.num_warps * target.lanes) > MOST_THREADS:
        raise OutOfResources(threads, MOST_THREADS, "threads")
    return found
