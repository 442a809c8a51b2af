"""Builds a Triton launch into a cubin. It runs in the compiler's process."""

import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from hwbench_cuda.targets import CARDS, LANES, MOST_THREADS

_CUOBJDUMP = Path(triton.__file__).with_name("backends") / "nvidia/bin/cuobjdump"
_TENSOR_MEMORY_COLUMNS = 512


def build(warm_up: Callable[[Any], Any], target: str) -> dict[str, int]:
    compiled = warm_up(GPUTarget("cuda", int(target.removeprefix("sm_")), LANES))
    metadata = compiled.metadata
    # Triton finds these only when it loads the code on a device.
    for needed, most, what in (
        (metadata.shared, CARDS[target].shared_kib << 10, "shared memory"),
        (getattr(metadata, "tmem_size", None) or 0, _TENSOR_MEMORY_COLUMNS, "tensor memory"),
        (metadata.num_warps * LANES, MOST_THREADS, "threads"),
    ):
        if needed > most:
            raise OutOfResources(needed, most, what)
    registers, stack_bytes = _usage(compiled.asm["cubin"], metadata.name)
    products = re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)\.", compiled.asm["ptx"])
    return {
        "registers": registers,
        "spills": stack_bytes // 4,
        "shared_bytes": metadata.shared,
        "matrix_instructions": len(products),
    }


def _usage(cubin: bytes, function: str) -> tuple[int, int]:
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listed = subprocess.run([_CUOBJDUMP, "-res-usage", file.name], capture_output=True)
    pattern = rf"Function {re.escape(function)}:\s+REG:(\d+) STACK:(\d+)"
    if not (found := re.search(pattern, listed.stdout.decode())):
        # The kernel compiled, so this must not count as its rejection.
        raise OSError(f"cuobjdump gave no figures: {listed.stderr.decode().strip()}")
    return int(found[1]), int(found[2])
