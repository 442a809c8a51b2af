"""What triton-ascend allows on the 910B family."""

from hwbench_portable import MODEST_LIMITS, AttentionTile, Chip, Compiler, Limits

VECTOR_CORES = {"Ascend910B3": 40, "Ascend910B1": 48, "Ascend910B2": 48, "Ascend910B4": 40}
# MiB of L2, and GiB of memory. These and the cores are as in CANN's platform_config files.
_MEMORIES = dict.fromkeys(VECTOR_CORES, (192, 64)) | {"Ascend910B4": (96, 32)}
_MOST_PROGRAMS = 65535


def limits(vector_cores: int) -> Limits:
    # One program a core is fastest. The blocks fit the 192 KB unified buffer twice over.
    return MODEST_LIMITS | {
        "programs": vector_cores,
        "cores": vector_cores,
        "matmul_tile": (128, 128, 64),
        "attention_forward": AttentionTile(64, 32, warps=4, stages=1),
        "attention_dq": AttentionTile(64, 32, warps=4, stages=1),
        "attention_dkv": AttentionTile(32, 64, warps=4, stages=1),
        "attention_small": AttentionTile(32, 32, warps=8, stages=1),
        "narrowest_block": 16,
        # Without either of these, triton-ascend 3.2 crashes.
        "least_gathered": 2,
        "counts_from_zero": True,
        "missing_dtypes": ("fp64", "uint32", "fp8"),
    }


def chip(target: str) -> Chip:
    from hwbench_npu.toolchain import find

    cores, (cache_mib, memory_gib) = VECTOR_CORES[target], _MEMORIES[target]
    return Chip(
        target,
        limits(cores),
        max_grid=(_MOST_PROGRAMS,) * 3,
        max_programs=_MOST_PROGRAMS,
        compiler=Compiler(target, find),
        has_threads=False,
        device_type="npu",
        triton_target=("npu", target, 0),
        properties={
            "total_memory": memory_gib << 30,
            "L2_cache_size": cache_mib << 20,
            "cube_core_num": cores // 2,
            "vector_core_num": cores,
        },
        driver_properties={"max_shared_mem": 1, "num_aicore": cores // 2, "num_vectorcore": cores},
    )
