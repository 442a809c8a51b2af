"""AMD's chips as simulator targets."""

from typing import NamedTuple

from hwbench_portable import Chip, Compiler
from hwbench_rocm.simulator.code_objects import triton_toolchain
from hwbench_rocm.targets import MOST_THREADS, Target


class _Card(NamedTuple):
    name: str
    multiprocessors: int
    """HIP counts pairs of compute units on RDNA."""
    l2_mib: int
    memory_gib: int
    features: str = ""


_CARDS = {
    "gfx1201": _Card("AMD Radeon RX 9070 XT", 32, 8, 16),
    "gfx1100": _Card("AMD Radeon RX 7900 XTX", 48, 6, 24),
    "gfx942": _Card("AMD Instinct MI300X", 304, 4, 192, ":sramecc+:xnack-"),
    "gfx950": _Card("AMD Instinct MI355X", 256, 4, 288, ":sramecc+:xnack-"),
}
_RESIDENT_THREADS = 2048


def chip(target: Target) -> Chip:
    card = _CARDS[target.name]
    return Chip(
        target.name,
        target.limits(),
        dot_precisions=("ieee", *["tf32"] * (target.name == "gfx942"), "bf16x3", "bf16x6"),
        compiler=Compiler(target.name, triton_toolchain),
        triton_target=("hip", target.name, target.lanes),
        torch_version={"hip": "7.0.0"},
        properties={
            "name": card.name,
            "gcnArchName": target.name + card.features,
            "major": int(target.family.removeprefix("gfx")),
            "minor": int(target.name[-2]),
            "multi_processor_count": card.multiprocessors,
            "total_memory": card.memory_gib << 30,
            "L2_cache_size": card.l2_mib << 20,
            "warp_size": target.lanes,
            "max_threads_per_block": MOST_THREADS,
            "max_threads_per_multi_processor": _RESIDENT_THREADS,
            "shared_memory_per_block": target.lds_bytes,
        },
        driver_properties={
            "arch": target.name + card.features,
            "max_shared_mem": target.lds_bytes,
            "max_num_regs": 65536,
            "max_threads_per_sm": _RESIDENT_THREADS,
            "multiprocessor_count": card.multiprocessors,
            "warpSize": target.lanes,
        },
    )
