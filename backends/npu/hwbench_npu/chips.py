"""What triton-ascend allows on the 910B family."""

from hwbench_portable.chips import MODEST_LIMITS, AttentionTile, Chip, Limits

VECTOR_CORES = {"Ascend910B3": 40, "Ascend910B1": 48, "Ascend910B2": 48, "Ascend910B4": 40}
_MOST_PROGRAMS = 65535


def limits(vector_cores: int) -> Limits:
    # One program a core is fastest. The blocks fit the 192 KB unified buffer twice over.
    return MODEST_LIMITS | {
        "programs": vector_cores,
        "cores": vector_cores,
        "matmul_tile": (128, 128, 64),
        "attention_forward": AttentionTile(64, 32, warps=4, stages=1),
        "narrowest_block": 16,
        # Without either of these, triton-ascend 3.2 crashes.
        "least_gathered": 2,
        "counts_from_zero": True,
    }


def chip(target: str) -> Chip:
    from hwbench_npu.toolchain import find
    from hwbench_portable.compiler import Compiler

    return Chip(
        target,
        limits(VECTOR_CORES[target]),
        max_grid=(_MOST_PROGRAMS,) * 3,
        max_programs=_MOST_PROGRAMS,
        missing_dtypes=("fp64", "uint32", "fp8"),
        compiler=Compiler(target, find),
    )
