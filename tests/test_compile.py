"""Every kernel builds for the GPUs that it claims, on a machine with none."""

import ctypes
import os
import re
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, files, version
from importlib.resources import files as package_files
from itertools import chain, product

import pytest
import torch

from hwbench_cuda.kernels import (
    append_kv,
    dequantize,
    expert_grouped,
    expert_matmul,
    few_rows,
    fp8_matmul,
    logits,
    moe,
    paged_attention,
    paged_plan,
    quant_matmul,
    quant_matvec,
    quantize_q8_1,
    rms_norm,
    some_rows,
    sum_lstm,
    tiled_attention,
)
from hwbench_cuda.kernels.formats import block_alignment, unit_alignment
from hwbench_cuda.kernels.product_plan import Product, alignment_of, plan
from hwbench_cuda.kernels.streamed_plan import plan_stream
from hwbench_cuda.launch import SM_90A_OPTIONS
from hwbench_portable.compiler import cached_build
from hwbench_portable.quant_formats import FORMATS

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
SHARED_BYTES = {80: 166912, 90: 232448}


@pytest.fixture(scope="module")
def nvrtc():
    try:
        paths = {path.name: path.locate() for path in files("nvidia-cuda-nvrtc")}
    except PackageNotFoundError:
        if os.environ.get("HWBENCH_REQUIRE_TOOLCHAINS"):
            raise
        pytest.skip("needs the nvidia-cuda-nvrtc package")
    # NVRTC looks for its built-ins by name, so they have to be loaded first.
    for pattern in (r"libnvrtc-builtins\.so.*", r"libnvrtc\.so.*"):
        library = ctypes.CDLL(next(paths[name] for name in paths if re.fullmatch(pattern, name)))
    return library


def builds(architecture):
    """Each build that some shape selects."""
    found = set()
    for dtype in DTYPES:
        for vector in (1, 16 // dtype.itemsize):
            for cols in (1 << power for power in range(3, 18)):
                found.add(rms_norm.choose_build(dtype, cols, vector))
                for spare in (0, 2, 4, 8):
                    found.add(sum_lstm.choose_build(dtype, cols, vector, spare, architecture >= 90))
                for op, spare in product(("argmax", "sample"), (0, 1, 2, 4, 8)):
                    found.add(
                        logits.choose_build(op, dtype, cols, vector, spare, architecture >= 90)
                    )
    return {build.program for build in found}


def quantised_builds(architecture, format):
    """Each path through the source. Every count of columns and alignment would take too long."""

    def built(program, columns, per_column, *starts):
        product = Product(format, 8192, 8192, columns, alignment_of(format, *starts))
        return plan(program, product, per_column, 108, SHARED_BYTES[architecture]).program

    def streamed(program, columns, *starts):
        product = Product(format, 28672, 8192, columns, unit_alignment(format, *starts))
        return plan_stream(program, product, 108, SHARED_BYTES[architecture]).program

    least = block_alignment(format)
    return [
        [built(quant_matvec.PROGRAM, 8, False, least), dequantize.program_for(format)],
        [built(expert_grouped.program_for(is_down=False, mostly_one=True), 8, False)],
        [streamed(quant_matvec.STREAMED, 2, least), built(quant_matvec.PROGRAM, 8, True)],
        quant_matmul.programs_for(format, 4, least, per_column=False),
        [built(expert_grouped.program_for(is_down=True, mostly_one=False), 8, True)],
        quant_matmul.programs_for(format, 2, least, per_column=True),
        [streamed(quant_matvec.STREAMED, 1), built(quant_matvec.PROGRAM, 1, False)],
        [streamed(expert_grouped.streamed_program_for(down, down), 1) for down in (False, True)],
        [quantize_q8_1.PLAIN, quantize_q8_1.GATED, built(quant_matvec.PROGRAM, 4, False)],
    ]


def hopper_builds():
    """For the shapes of real models, and a few others. The GPU tests build many more."""
    half, bfloat16, fp8 = torch.float16, torch.bfloat16, torch.float8_e4m3fn
    for cache, dim, group, heads in [
        *product((bfloat16, fp8), [128], [4], (8, 512)),
        (bfloat16, 128, 16, 8),
        (fp8, 64, 7, 8),
    ]:
        tiling = paged_plan.decode_tiling(group, dim * cache.itemsize, heads)
        yield paged_attention.decode_program(bfloat16, cache, dim, group, 16, tiling)
    yield paged_attention.decode_program(half, half, 64, 7, 1, tiling, is_long=True)
    layout = append_kv.AppendLayout(
        16, 8, 128, 768, page_stride=2048, slot_stride=16, head_stride=256
    )
    for is_fp8, octets in product((False, True), (1, 1 << 20)):
        tiles = append_kv.tiling_for(octets, is_fp8, 132)
        yield append_kv.program_for(bfloat16 if octets > 1 else half, is_fp8, layout, tiles)
    yield tiled_attention.program_for(bfloat16, 128, 4, 0, causal=True, windowed=False)
    yield tiled_attention.program_for(bfloat16, 128, 4, 16, causal=True, windowed=False)
    yield tiled_attention.program_for(half, 64, 7, 24, causal=True, windowed=True, parts=4)
    yield paged_attention.joining_program(bfloat16, 128, 16)
    yield from (fp8_matmul.program_for(tiling, True) for tiling in fp8_matmul.TILINGS)
    yield fp8_matmul.program_for(fp8_matmul.TILINGS[-1], False)
    for is_int4, m, n in product((False, True), (8, 32, 64), (576, 12288)):
        yield some_rows.program_for(
            is_int4, bfloat16, some_rows.tiling_for(is_int4, m, n, 32, 132), True
        )
    for format, m, row_bytes in (("int4", 1, 2048), ("int4", 32, 2048), ("mxfp4", 16, 1616)):
        yield few_rows.program_for(
            format, bfloat16, few_rows.tiling_for(m, 12288, 132), row_bytes, m > 1
        )
    yield from (moe.SORT, moe.SUM)
    for dtype, is_down in product((bfloat16, fp8), (False, True)):
        tiling = moe.MATVEC[is_down, dtype == fp8]
        yield moe.matvec_program(dtype, is_down, 768 if is_down else 2048, tiling)
        for entries in (1, 128):
            yield expert_matmul.program_for(
                is_down, dtype, moe.tilings_for(entries, dtype == fp8)[is_down]
            )


def test_no_cuda_source_is_left_out():
    sources = {path.name for path in package_files("hwbench_cuda.kernels").iterdir()}
    quantised = chain(*quantised_builds(90, "Q2_0"), *quantised_builds(90, "Q4_K"))
    entries = {build.entry for build in (*builds(90), *quantised, *hopper_builds())}
    assert {f"{entry}.cu" for entry in entries} == {n for n in sources if n.endswith(".cu")}


@pytest.mark.slow
@pytest.mark.parametrize("entry", sorted({build.entry for build in builds(90)}))
@pytest.mark.parametrize("architecture", [80, 90])
def test_cuda_kernels_compile_without_spills(nvrtc, record, architecture, entry):
    programs = [build for build in builds(architecture) if build.entry == entry]
    require_no_spills(nvrtc, record, entry, programs, architecture)


@pytest.mark.slow
@pytest.mark.parametrize(("turn", "format"), list(enumerate(FORMATS)))
def test_quantised_kernels_compile_without_spills(nvrtc, record, turn, format):
    """The formats take turns with the kernels and the chips. On a GPU, all pairs are run."""
    architecture = (90, 80)[turn % 2]
    kernels = quantised_builds(architecture, format)
    require_no_spills(nvrtc, record, format, kernels[turn % len(kernels)], architecture)


@pytest.mark.slow
@pytest.mark.parametrize("entry", sorted({build.entry for build in hopper_builds()}))
def test_hoppers_kernels_keep_their_tiles_in_registers(nvrtc, record, entry):
    """Some spill a few words outside their main loops, where no register is left over."""
    programs = [build for build in hopper_builds() if build.entry == entry]
    with logs_of(nvrtc, record, f"{entry}: NVRTC for sm_90a", programs, SM_90A_OPTIONS) as logs:
        for log in logs:
            assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= 32, log
            assert "Performance Loss" not in log, log


def require_no_spills(nvrtc, record, name, programs, architecture):
    options = ["-ftz=true", f"-arch=sm_{architecture}"]
    with logs_of(nvrtc, record, f"{name}: NVRTC for sm_{architecture}", programs, options) as logs:
        for log in logs:
            assert " 0 bytes stack frame, 0 bytes spill stores" in log, log


@contextmanager
def logs_of(nvrtc, record, check, programs, options):
    common = [*options, "--ptxas-options=-v"]
    every = sorted((program.source(), [*program.options(), *common]) for program in programs)
    with record.builds(check, every, (version("nvidia-cuda-nvrtc"), every)) as chosen:
        yield (f"{flags}\n{compiler_log(nvrtc, source, flags)}" for source, flags in chosen)


def compiler_log(nvrtc, source, flags):
    def build(path):
        program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, None, None)
        encoded = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
        status = nvrtc.nvrtcCompileProgram(program, len(flags), encoded)
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        assert status == 0, (flags, log.value.decode())
        path.write_bytes(log.value)

    key = (version("nvidia-cuda-nvrtc"), source, flags)
    return cached_build("nvrtc", key, ".log", build).read_text()
