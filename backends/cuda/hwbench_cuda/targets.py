"""NVIDIA's chips as data."""

from pathlib import Path
from typing import NamedTuple

from hwbench_portable import (
    MODEST_LIMITS,
    AttentionTile,
    Chip,
    Compiler,
    Limits,
    MatmulTile,
    PagedTiles,
    ProductTile,
    ProductTiles,
    ShortAttention,
    Toolchain,
)


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_kib: int
    """The most that one block may ask for."""
    resident_threads: int
    cache_mib: int
    memory_gib: int


CARDS = {
    "sm_90": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 227, 2048, 50, 80),
    "sm_75": Card("Tesla T4", (7, 5), 40, 64, 1024, 4, 15),
    "sm_80": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163, 2048, 40, 80),
    "sm_89": Card("NVIDIA L4", (8, 9), 58, 99, 1536, 48, 22),
    "sm_100": Card("NVIDIA B200", (10, 0), 148, 227, 2048, 126, 179),
}
LANES, MOST_THREADS, _REGISTERS = 32, 1024, 65536

# Few rows are bound by memory, so their tiles are narrow, for many programs, and have many stages,
# for many loads in flight.
_HOPPER_PRODUCTS = ProductTiles(
    fp8=(
        ProductTile(16, 64, 128, warps=4, stages=6, up_to=16),
        ProductTile(64, 64, 128, warps=4, stages=5, up_to=256),
        # Two programs share an SM, so that one can multiply while the other scales its sums.
        ProductTile(64, 128, 128, warps=4, stages=4),
    ),
    w4a16=(
        ProductTile(16, 64, 256, warps=4, stages=4, up_to=16),
        ProductTile(32, 64, 256, warps=4, stages=3, up_to=64),
        ProductTile(128, 128, 64, warps=8, stages=4, per_core=1),
    ),
    decoded_from=256,
    experts=(
        ProductTile(16, 64, 128, warps=4, stages=5, up_to=8),
        ProductTile(64, 128, 64, warps=4, stages=4, up_to=48),
        ProductTile(128, 256, 64, warps=8, stages=4),
    ),
    fp8_experts=(
        ProductTile(16, 64, 128, warps=4, stages=6, up_to=8),
        ProductTile(32, 64, 128, warps=4, stages=5, up_to=24),
        ProductTile(64, 128, 128, warps=4, stages=3),
    ),
    swapped_below=64,
)
_AMPERE_PRODUCTS = ProductTiles.alike(
    ProductTile(16, 64, 128, warps=4, stages=3, up_to=16),
    ProductTile(64, 128, 64, warps=8, stages=3),
)


def limits(
    capability: tuple[int, int], shared_bytes: int, cores: int = MODEST_LIMITS["cores"]
) -> Limits:
    common = MODEST_LIMITS | {"programs": 2**31 - 1, "cores": cores, "row_block": 16384}
    # Before Ampere, Triton does not use the tensor cores, and a tile takes twice the room.
    if capability < (8, 0) or shared_bytes < 99 << 10:
        return common
    common |= {
        "matmul_tile": (128, 128, 32),
        "matmul_stages": 3,
        "counted_ids": 4096,
        "products": _AMPERE_PRODUCTS,
        "attention_forward": AttentionTile(64, 64, warps=4, stages=1),
        "attention_dq": AttentionTile(64, 32, warps=4, stages=1),
        "attention_dkv": AttentionTile(32, 64, warps=4, stages=1),
        "attention_small": AttentionTile(32, 32, warps=8, stages=1),
        "paged_attention": PagedTiles(
            decode=AttentionTile(16, 64, warps=4, stages=3),
            prefill=AttentionTile(64, 64, warps=4, stages=1),
            most_decode_rows=64,
            programs_per_core=2,
            least_steps=1,
        ),
        "converts_e4m3": capability >= (8, 9),
    }
    # Only the data-centre chips have the shared memory for large tiles.
    if capability == (9, 0):
        return common | {
            "matmul_tile": (128, 256, 64),
            # Reading b is all the work, so each program keeps 64 KiB of it or more in flight.
            "matmul_few_rows": (
                MatmulTile(16, 128, 128, warps=4, stages=4),
                MatmulTile(16, 64, 128, warps=4, stages=4),
                MatmulTile(16, 32, 256, warps=4, stages=5),
            ),
            "matmul_tma": (
                MatmulTile(128, 256, 64, warps=8, stages=4, per_core=1, stored_in_halves=True),
                MatmulTile(128, 128, 64, warps=4, stages=5, per_core=1),
            ),
            "products": _HOPPER_PRODUCTS,
            # Two programs of four warps share an SM, so that one can use the tensor cores while
            # the other takes its exponentials.
            "attention_forward": AttentionTile(128, 64, warps=4, stages=2),
            "attention_short": ShortAttention(
                AttentionTile(64, 64, warps=4, stages=3), up_to=2048, sequences=8, one_loop=True
            ),
            "attention_dq": AttentionTile(64, 64, warps=4, stages=2),
            "attention_dkv": AttentionTile(64, 64, warps=4, stages=2),
            # The page numbers take half of the stages, so five keep two tiles of keys and values
            # in flight.
            "paged_attention": PagedTiles(
                decode=AttentionTile(16, 64, warps=4, stages=5),
                prefill=AttentionTile(128, 64, warps=8, stages=5),
                most_decode_rows=128,
                programs_per_core=3,
                least_steps=1,
                decode_registers=168,
            ),
            "copy_engine": True,
        }
    if capability == (8, 0):
        return common | {
            "matmul_tile": (128, 256, 64),
            "attention_forward": AttentionTile(128, 64, warps=8, stages=3),
        }
    return common


def chip(target: str) -> Chip:
    card = CARDS[target]
    (major, minor), shared_bytes = card.capability, card.shared_kib << 10
    has_tf32 = major >= 8
    adapter = Path(__file__).with_name("triton_adapter.py")
    return Chip(
        target,
        limits(card.capability, shared_bytes),
        dot_precisions=(
            *(("tf32", "ieee") if has_tf32 else ("ieee", "tf32")),
            *("tf32x3", "bf16x3", "bf16x6"),
        ),
        compiler=Compiler(target, lambda: Toolchain.installed(adapter, Path(__file__))),
        triton_target=("cuda", 10 * major + minor, LANES),
        torch_version={"cuda": "12.8"},
        properties={
            "name": card.name,
            "major": major,
            "minor": minor,
            "multi_processor_count": card.multiprocessors,
            "total_memory": card.memory_gib << 30,
            "L2_cache_size": card.cache_mib << 20,
            "warp_size": LANES,
            "max_threads_per_block": MOST_THREADS,
            "max_threads_per_multi_processor": card.resident_threads,
            "regs_per_multiprocessor": _REGISTERS,
            "shared_memory_per_block": 48 << 10,
            "shared_memory_per_block_optin": shared_bytes,
            # From Ampere on, the system keeps 1 KiB of each block's.
            "shared_memory_per_multiprocessor": shared_bytes + 1024 * (major >= 8),
        },
        driver_properties={
            "max_shared_mem": shared_bytes,
            "max_num_regs": _REGISTERS,
            "multiprocessor_count": card.multiprocessors,
            "warpSize": LANES,
        },
    )
