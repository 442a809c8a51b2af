"""Every kernel builds for the GPUs that it claims, on a machine with none."""

import ctypes
import os
import re
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, files, version
from importlib.resources import files as package_files
from itertools import chain, product

import pytest
import torch

from hwbench_cuda.kernels import (
    dequantize,
    expert_grouped,
    few_columns,
    logits,
    quant_matmul,
    quant_matvec,
    quantize_q8_1,
    rms_norm,
    sum_lstm,
)
from hwbench_cuda.kernels.formats import block_alignment
from hwbench_cuda.kernels.product_plan import Product, alignment_of, plan
from hwbench_portable.compiler import cache_folder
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

    least = block_alignment(format)
    one_column = built(quant_matvec.PROGRAM, 1, False)
    if few_columns.takes(format, 1):
        one_column = few_columns.program_for(format, 1, least, stages_x=True)
    return [
        [built(quant_matvec.PROGRAM, 8, False, least), dequantize.program_for(format)],
        [built(expert_grouped.program_for(is_down=False, mostly_one=True), 8, False)],
        [one_column, built(quant_matvec.PROGRAM, 8, True)],
        quant_matmul.programs_for(format, 4, least, per_column=False),
        [built(expert_grouped.program_for(is_down=True, mostly_one=False), 8, True)],
        quant_matmul.programs_for(format, 2, least, per_column=True),
        [quantize_q8_1.PLAIN, quantize_q8_1.GATED, built(quant_matvec.PROGRAM, 4, False)],
    ]


def test_no_cuda_source_is_left_out():
    sources = {path.name for path in package_files("hwbench_cuda.kernels").iterdir()}
    quantised = chain(*quantised_builds(90, "Q2_0"), *quantised_builds(90, "Q4_K"))
    entries = {build.entry for build in (*builds(90), *quantised)}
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


def require_no_spills(nvrtc, record, name, programs, architecture):
    common = ["-ftz=true", f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    every = sorted((program.source(), [*program.options(), *common]) for program in programs)
    content = version("nvidia-cuda-nvrtc"), every
    with record.builds(f"{name}: NVRTC for sm_{architecture}", every, content) as chosen:
        for source, flags in chosen:
            log = compiler_log(nvrtc, source, flags)
            assert " 0 bytes stack frame, 0 bytes spill stores" in log, (flags, log)


def compiler_log(nvrtc, source, flags):
    """Kept under a hash of all that went into the build."""
    key = repr((version("nvidia-cuda-nvrtc"), source, flags)).encode()
    kept = cache_folder("nvrtc") / f"{sha256(key).hexdigest()}.log"
    if not kept.exists():
        program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, None, None)
        encoded = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
        status = nvrtc.nvrtcCompileProgram(program, len(flags), encoded)
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        assert status == 0, (flags, log.value.decode())
        draft = kept.with_suffix(f".{os.getpid()}")
        draft.write_bytes(log.value)
        draft.replace(kept)
    return kept.read_text()
