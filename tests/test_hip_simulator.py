"""The lane simulator: it follows HIP, and catches what a chip would get wrong."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import hwbench
import hwbench_rocm
from hwbench import KernelFault, UsageError
from hwbench_rocm.simulator import host
from hwbench_rocm.simulator.compilers import candidates
from hwbench_rocm.simulator.device import SimulatedRocm
from hwbench_rocm.targets import SIMULATED, Target
from support import bench, command, evaluate, results_in, write
from toolchains import need, need_cross_compiler, need_host_compiler

KERNELS = Path(hwbench_rocm.__file__).with_name("kernels")


@pytest.fixture(autouse=True)
def _host_compiler():
    need_host_compiler()


@pytest.fixture(params=["clang", "g++"])
def either_compiler(request, monkeypatch):
    """The two watch memory in different ways."""
    named = (compiler for compiler in candidates("g++") if compiler.name.startswith(request.param))
    need(compiler := next(named, None), request.param)
    found = host.Host(compiler)
    monkeypatch.setattr(host, "host", lambda: found)


@pytest.fixture
def run(tmp_path):
    """Launches `kernel` from this source, and gives what the simulator saw."""
    shutil.copy(KERNELS / "wave.h", tmp_path)

    def launch(source, *arguments, target="gfx1201", grid=(1,), block=(64,), lds=0, entry="kernel"):
        device = SimulatedRocm(Target(target))
        start = device.load_source(write(tmp_path / "k.hip", source), entry)
        with device.observe() as seen:
            start(grid, block, arguments, lds)
        return seen

    return launch


REVERSE = """
    __global__ void kernel(float* x) {
      __shared__ float tile[128];
      tile[threadIdx.x] = x[threadIdx.x];
      FIRST;
      const float mirrored = tile[127 - threadIdx.x];
      SECOND;
      tile[threadIdx.x] = mirrored + 1;
      __syncthreads();
      x[threadIdx.x] = tile[threadIdx.x];
    }
"""


@pytest.mark.parametrize("missing", [None, "FIRST", "SECOND"])
def test_a_missing_barrier_is_named(run, either_compiler, missing):
    source = re.sub("FIRST|SECOND", lambda m: "__syncthreads()" * (m[0] != missing), REVERSE)
    x = torch.arange(128.0)
    if missing:
        with pytest.raises(
            KernelFault, match=r"race: .* of tile in LDS at k\.hip:\d, .* no __sync"
        ):
            run(source, x, block=[128])
    else:
        seen = run(source, x, block=[128])
        assert x.tolist() == list(range(128, 0, -1))
        assert (seen.bytes_loaded, seen.bytes_stored) == (512, 512)


def test_a_race_fails_even_where_this_order_gives_the_right_answer(run):
    source = """
        __global__ void kernel(int* total) {
          __shared__ int sum;
          if (threadIdx.x == 0) sum = 0;
          BARRIER;
          atomicAdd(&sum, 1);
          __syncthreads();
          if (threadIdx.x == 0) atomicAdd(total, sum);
        }
    """
    total = torch.zeros(1, dtype=torch.int32)
    run(source.replace("BARRIER", "__syncthreads()"), total, grid=[3])
    assert total.item() == 192
    with pytest.raises(KernelFault, match="has a race"):
        run(source.replace("BARRIER", ""), total)


def test_a_wave_barrier_is_enough_only_within_a_wave(run):
    source = REVERSE.replace("128", "64").replace("127", "63")
    source = re.sub("FIRST|SECOND", "__builtin_amdgcn_wave_barrier()", source)
    x = torch.arange(64.0)
    run(source, x, target="gfx942")
    assert x.tolist() == list(range(64, 0, -1))
    with pytest.raises(KernelFault, match=r"no __syncthreads\(\) between"):
        run(source, x, target="gfx1201")


def edited(tmp_path, monkeypatch, old, new):
    """Our own kernels, with one mistake in their header."""
    folder = shutil.copytree(KERNELS, tmp_path / "kernels")
    text = (folder / "wave.h").read_text()
    assert old in text
    (folder / "wave.h").write_text(text.replace(old, new))
    monkeypatch.setattr("hwbench_rocm.programs.__file__", str(tmp_path / "programs.py"))


@pytest.mark.parametrize(("target", "status"), [("gfx1201", "passed"), ("gfx942", "failed")])
def test_a_wave32_reduction_fails_on_wave64(tmp_path, monkeypatch, target, status):
    edited(tmp_path, monkeypatch, "value = lane_sum(value);", "value = lane_sum<32>(value);")
    assert evaluate("rms_norm[rows=2]", "hip", bench("rocm", "sim", target)).status == status


PRODUCT = """
    #include "wave.h"
    KERNEL(LANES) kernel(const Half* a, const Half* b, float* c) {
      const Tile tile = multiply_add(load_operand(a, 16), load_operand(b, 16), Tile{} + 1);
      for (int i = 0; i < TILE_VALUES; ++i) c[tile_row(i) * 16 + tile_column()] = tile[i];
    }
"""


def product_is_right(run, source, target):
    a, b = torch.randint(-9, 9, (2, 16, 16), generator=torch.Generator().manual_seed(0)).half()
    c = torch.zeros(16, 16)
    run(source, a, b, c, target=target, block=[Target(target).lanes])
    return torch.equal(c, a.float() @ b.float().T + 1)


@pytest.mark.parametrize("target", SIMULATED)
def test_a_matrix_tile_is_right_on_each_chip(run, either_compiler, target):
    assert product_is_right(run, PRODUCT, target)


def test_a_wrong_matrix_layout_is_caught(run):
    gfx11_rows = PRODUCT.replace("tile_row(i)", "(2 * i + lane() / 16)")
    assert product_is_right(run, gfx11_rows, "gfx1100")
    assert not product_is_right(run, gfx11_rows, "gfx1201")
    upper_half_empty = PRODUCT.replace(
        "load_operand(a, 16)", "lane() < 16 ? load_operand(a, 16) : Operand{}"
    )
    with pytest.raises(KernelFault, match=r"wrong matrix layout .* lanes 0 and 16"):
        product_is_right(run, upper_half_empty, "gfx1100")
    with pytest.raises(KernelFault, match="with 16 lanes, and it needs all 32"):
        product_is_right(
            run, PRODUCT.replace("const Tile", "if (lane() > 15) return; Tile"), "gfx1201"
        )


def test_another_familys_instruction_does_not_compile(run):
    source = PRODUCT.replace("multiply_add", "__builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12")
    with pytest.raises(UsageError, match=r"k\.hip does not compile .* says: .*k\.hip:4"):
        product_is_right(run, source, "gfx942")


@pytest.mark.parametrize("target", ["gfx1201", "gfx942"])
def test_shuffles_and_indices_follow_hip(run, target):
    source = """
        #include <hip/hip_runtime.h>
        template <class T> __global__ void kernel(T* out) {
          const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
          out += ((blockIdx.y * gridDim.x + blockIdx.x) * 64 + thread) * 5;
          const T mine = thread + (1ll << 40);
          out[0] = __shfl_xor(mine, 5) - (1ll << 40);
          out[1] = __shfl_down(thread, 3, 8);
          out[2] = __shfl_up(thread, 1);
          out[3] = __shfl(thread, 18, 16);
          out[4] = __popcll(__ballot(thread % 4 == 0));
        }
    """
    out, lanes = torch.zeros(6, 64, 5, dtype=torch.int64), Target(target).lanes
    run(source, out, target=target, grid=[2, 3], block=[8, 4, 2], entry="kernel<long long>")
    expected = [
        [t ^ 5, t + 3 * (t % 8 < 5), t - (t % lanes > 0), t // 16 * 16 + 2, lanes // 4]
        for t in range(64)
    ]
    assert out.tolist() == [expected] * 6


def test_shuffles_that_diverge_are_unsupported_and_not_guessed_at(run):
    source = """
        __global__ void kernel(float* x) {
          if (threadIdx.x < 16) x[threadIdx.x] = __shfl_xor(x[threadIdx.x], 1);
          x[threadIdx.x] = __shfl_xor(x[threadIdx.x], 16);
        }
    """
    with pytest.raises(NotImplementedError, match="lines 3 and 4"):
        run(source, torch.zeros(64))


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("y[i] = x[i + 1]", "loads out of bounds .* offset 64 from argument 1"),
        ("y[i - 1] = x[i]", "stores out of bounds .* offset -1 from argument 2"),
        ("((float4*)y)[i / 4] = ((float4*)x)[i / 4 + 1]", "loads out of bounds"),
        ("struct Big { float v[32]; }; ((Big*)y)[i] = *(Big*)x", "stores out of bounds"),
        ("atomicAdd(y + 64, 1.f)", "updates out of bounds"),
        ("extern __shared__ float s[]; s[i] = 1; __syncthreads(); y[i] = s[0]", "with 252 bytes"),
    ],
)
def test_every_access_is_bounded(run, either_compiler, statement, complaint):
    source = f"__global__ void kernel(float* x, float* y) {{ int i = threadIdx.x; {statement}; }}"
    x, y = torch.zeros(2, 3, 64)[:, 1]
    with pytest.raises(KernelFault, match=complaint):
        run(source, x, y, lds=252)


@pytest.mark.parametrize("size", [1, 2, 3, 8, 12, 16, 32, 36, 64, 500])
def test_a_copy_of_any_size_is_seen(run, either_compiler, size):
    source = f"""
        struct Item {{ char bytes[{size}]; }};
        __global__ void kernel(Item* x, Item* y) {{
          y[0] = x[0];
          __builtin_memcpy(y + 1, x + 1, sizeof(Item));
          memset(y + 2, 7, sizeof(Item));
        }}
    """
    seen = run(source, *torch.zeros(2, 3 * size, dtype=torch.uint8), block=[1])
    assert (seen.bytes_loaded, seen.bytes_stored) == (2 * size, 3 * size)


def test_lds_is_undefined_again_in_every_block(run):
    source = """
        __global__ void kernel(float* y) {
          extern __shared__ float s[];
          if (blockIdx.x == 0) s[threadIdx.x] = y[0];
          __syncthreads();
          if (threadIdx.x == 0) y[blockIdx.x + 1] = s[63];
        }
    """
    with pytest.raises(KernelFault, match=r"block \(1, 0, 0\) loads .* 63 of the dynamic LDS"):
        run(source, torch.ones(3), grid=[2], lds=256)


def test_arguments_must_be_what_the_kernel_declares(run):
    source = "__global__ void kernel(float* y, int n, double x) { if (y) *y = n * x; }"
    run(source, y := torch.zeros(1), np.int32(-3), np.float64(0.5))
    assert y.item() == -1.5
    run(source, None, np.int32(1), np.float64(1))
    with pytest.raises(UsageError, match=r"3 of kernel is a float of 64 bits, .* a float of 32"):
        run(source, y, np.int32(1), np.float32(1))
    with pytest.raises(UsageError, match="takes 3 arguments, and was given 1"):
        run(source, y)


def test_a_launch_must_fit_the_chip(run, compiler_checks):
    need_cross_compiler()
    source = """
        __global__ void __launch_bounds__(64) kernel(float* y) {
          __shared__ float s[1024];
          s[threadIdx.x] = *y;
          __syncthreads();
          if (threadIdx.x == 0) *y = s[int(*y)];
        }
    """
    y = torch.zeros(1)
    (build,) = run(source, y, lds=100_000, target="gfx950").builds
    assert (build["shared_bytes"], build["spills"]) == (104_096, 0) and build["registers"] > 0
    with pytest.raises(KernelFault, match="needs 104096 bytes of LDS, and gfx942 has 65536"):
        run(source, y, lds=100_000, target="gfx942")
    with pytest.raises(KernelFault, match=r"128 threads, and __launch_bounds__\(64\)"):
        run(source, y, block=[128])
    with pytest.raises(KernelFault, match="at most 1024 threads"):
        run(source, y, block=[32, 33])


def test_spills_are_counted(run, compiler_checks):
    need_cross_compiler()
    source = """
        __global__ void kernel(float* y, int n) {
          float many[2000];
          for (int i = 0; i < 2000; ++i) many[i] = y[0] + i;
          y[0] = many[n];
        }
    """
    assert run(source, torch.zeros(1), np.int32(7), block=[1]).builds[0]["spills"] >= 2000


def test_a_kernel_may_have_a_name_that_means_something_in_yaml(run, compiler_checks):
    need_cross_compiler()
    source = "".join(f'extern "C" __global__ void {name}(int* y) {{}}' for name in ("on", "inf"))
    assert run(source, None, entry="on").builds[0]["function"] == "on"


def test_an_edit_to_a_header_is_seen(run, tmp_path):
    source = '#include "value.h"\n__global__ void kernel(float* y) { *y = VALUE; }'
    for value in (1, 2):
        write(tmp_path / "value.h", f"#define VALUE {value}\n")
        run(source, y := torch.zeros(1))
        assert y.item() == value


def test_without_a_compiler_for_the_chip_the_result_says_so(run, monkeypatch, compiler_checks):
    monkeypatch.setattr("hwbench_rocm.simulator.code_objects.cross_compiler", lambda target: None)
    seen = run("__global__ void kernel(float* y) { *y = 1; }", torch.zeros(1))
    assert not seen.builds and seen.unchecked[0].startswith("no clang builds")


def test_without_a_host_compiler_hip_kernels_are_skipped(tmp_path):
    options = ["--backend", "rocm", "--mode", "sim", "--case", "rms_norm[rows=1,cols=8]"]
    done = command("run", *options, "--json", tmp_path / "r.json", HWBENCH_CXX="no-such-compiler")
    results = {result["kernel"]: result for result in results_in(tmp_path / "r.json")}
    assert (done.returncode, results["hip"]["status"]) == (0, "skipped")
    assert "needs clang" in results["hip"]["reason"]


def test_a_guard_takes_the_branch_that_it_takes_on_the_chip(run, either_compiler, compiler_checks):
    source = """
        #if __HIP_DEVICE_COMPILE__ && __HIPCC__ && __HIP_PLATFORM_AMD__ && __AMDGCN__ && __gfx1201__
        __global__ void kernel(float* x) { x[0] = isnan(x[1]) ? 3 : 2; }
        #endif
    """
    run(source, x := torch.tensor([0, torch.nan]), block=(1,))
    assert x[0] == 3


def test_a_cuda_file_is_refused(tmp_path):
    with pytest.raises(hwbench.Unavailable, match=r"does not run \.cu files"):
        SimulatedRocm(Target("gfx942")).load_source(write(tmp_path / "k.cu", ""), "kernel")
