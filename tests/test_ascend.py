"""Users' kernels and ours before the Ascend compiler. `hwbench install-ascend` installs it."""

import enum
import os
import sys

import pytest
import torch

import hwbench
from edge_parts import uses_fp8
from hwbench.core.settings import Settings
from hwbench.plugins.registry import registry
from hwbench.worker.bench import Bench
from hwbench_npu import toolchain
from support import case_of, command, evaluate, path_with, results_in, write
from toolchains import need_ascend_compiler

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
from launches import launches  # noqa: E402

exp = tl.exp
pytestmark = pytest.mark.sim
CASE = "softmax[rows=2,cols=8,dtype=float32]"
REJECTED = "is rejected for Ascend910B3 by triton-ascend 3.2.0 with ascendnpu-ir 1.0.0: "


@pytest.fixture
def npu(monkeypatch):
    monkeypatch.setenv("HWBENCH_COMPILER_CHECKS", "1")
    need_ascend_compiler()
    return Bench(Settings("npu", "sim"))


class Flaw(enum.IntEnum):
    NONE, FLOAT64, NEWER = range(3)


@triton.jit
def shifted(logits, FLAW: tl.constexpr):
    if FLAW == 1:
        logits = logits.to(tl.float64)
    if FLAW == 2:
        logits = tl.map_elementwise(same, logits)
    return logits - tl.max(logits, 0)


@triton.jit
def same(x):
    return x


@triton.jit
def softmax_kernel(x, y, cols, BLOCK: tl.constexpr, FLAW: tl.constexpr = 0):
    at = tl.arange(0, BLOCK)
    start = tl.program_id(0) * cols
    logits = tl.load(x + start + at, mask=at < cols, other=float("-inf"))
    powers = exp(shifted(logits, FLAW))
    tl.store(y + start + at, powers / tl.sum(powers, 0), mask=at < cols)


def softmax(block=8, flaw=Flaw.NONE, **options):
    return lambda x, y: softmax_kernel[(len(x),)](x, y, x.shape[1], block, flaw, **options)


def test_a_kernel_that_fits_is_compiler_checked(npu):
    result = evaluate(CASE, softmax(), npu)
    assert (result.status, result.notes) == ("passed", [])
    assert [build.function for build in result.builds] == ["softmax_kernel"]
    assert npu.environment().versions["compiler"] == result.builds[0].compiler
    assert list(npu.device.findings()) == [("compiler check", True, result.builds[0].compiler)]


@pytest.mark.parametrize(
    ("kernel", "quote"),
    [
        (softmax(block=65536), "bishengir-compile: ub overflow, requires"),
        (softmax(flaw=Flaw.FLOAT64), "but got fp64"),
        (softmax(flaw=Flaw.NEWER), "at `logits = tl.map_elementwise(same, logits)` in shifted"),
        (softmax(maxnreg=64), "maxnreg was specified but unrecognised"),
    ],
    ids=["overflow", "float64", "newer Triton", "another vendor's option"],
)
def test_a_rejection_is_a_failure_that_quotes_the_compiler(npu, kernel, quote):
    result = evaluate(CASE, kernel, npu)
    assert result.status == "failed"
    assert quote in result.reason.partition(f"softmax_kernel {REJECTED}")[2], result.reason


@triton.jit
def looping_kernel(x, y, rows, BLOCK: tl.constexpr):
    for row in range(rows):
        at = row * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, tl.load(x + at) + 1)


def test_the_vendors_launch_options_reach_its_compiler(npu):
    x = torch.zeros(2, 32768)
    with pytest.raises(hwbench.KernelFault, match="ub overflow"), npu.device.observe():
        looping_kernel[(1,)](x, x, 2, 32768)
    with npu.device.observe() as seen:
        looping_kernel[(1,)](x, x, 2, 32768, multibuffer=False)
    assert (len(seen.builds), seen.notes) == (1, [])
    assert seen.builds[0]["shared_bytes"] == 32768 * 4


def test_autotuning_passes_over_what_overflows(npu):
    def tuned(*blocks):
        kernel = triton.autotune([triton.Config({"BLOCK": n}) for n in blocks], [])(softmax_kernel)
        return evaluate(CASE, lambda x, y: kernel[(2,)](x, y, 8), npu)

    result = tuned(65536, 8)
    assert (result.status, len(result.builds)) == ("passed", 1)
    assert "refused BLOCK=65536, num_warps=4, num_stages=3, which was passed" in result.notes[-1]
    assert "ub overflow" in tuned(65536, 131072).reason


def test_a_kernel_defined_inside_a_test_is_checked(npu):
    @triton.jit
    def inner(x, y, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        powers = tl.exp(tl.load(x + at, mask=at < 8, other=float("-inf")))
        tl.store(y + at, powers / tl.sum(powers, 0), mask=at < 8)

    def checked(block):
        case = "softmax[rows=1,cols=8,dtype=float32]"
        where = {"case": case, "backend": "npu", "mode": "sim"}
        return hwbench.check("softmax", lambda x, y: inner[(1,)](x, y, block), **where)

    assert checked(8).results[0].builds[0].function == "inner"
    with pytest.raises(AssertionError, match="ub overflow"):
        checked(65536)


USERS_FILE = """
    import torch
    import triton
    import triton.language as tl

    import helpers

    @triton.jit
    def kernel(x, y):
        at = tl.arange(0, helpers.BLOCK)
        powers = helpers.powers(tl.load(x + tl.program_id(0) * 8 + at, mask=at < 8, other=-1e9))
        tl.store(y + tl.program_id(0) * 8 + at, powers / tl.sum(powers, 0), mask=at < 8)

    def softmax(x, y):
        kernel[(len(x),)](x, y)
"""
HELPERS = """
    import triton
    from triton.language import constexpr, exp{imported}

    BLOCK = constexpr({block})

    @triton.jit
    def powers(x):
        return exp(x)
"""


@pytest.mark.slow
def test_files_and_modules_are_checked_with_their_neighbours(npu, tmp_path):
    kinds = {"fits": (8, ""), "large": (65536, ""), "newer": (8, ", map_elementwise")}
    for name, (block, imported) in kinds.items():
        write(tmp_path / name / "mine.py", USERS_FILE)
        write(tmp_path / name / "helpers.py", HELPERS.format(block=block, imported=imported))
    kernels = ["mine:softmax", "../large/mine.py:softmax", "../newer/mine.py:softmax"]
    done = command(
        *("run", "--backend", "npu", "--mode", "sim", "--case", CASE, "--json", "out.json"),
        *(f"--kernel={kernel}" for kernel in kernels),
        cwd=tmp_path / "fits",
    )
    results = {result["kernel"]: result for result in results_in(tmp_path / "fits/out.json")}
    fits, large, newer = (results[kernel] for kernel in kernels)
    assert (done.returncode, fits["status"], len(fits["builds"])) == (1, "passed", 1)
    assert "ub overflow" in large["reason"]
    assert "`from triton.language import map_elementwise` fails" in newer["reason"]
    assert "1 result was compiler-checked by triton-ascend 3.2.0" in done.stdout


def test_without_the_toolchain_simulation_runs_and_says_so_once(tmp_path):
    absent = {"HWBENCH_COMPILER_CHECKS": "1", toolchain.VARIABLE: str(tmp_path)}
    arguments = ("--backend", "npu", "--mode", "sim", "--op", "softmax", "--json", "out.json")
    done = command("run", *arguments, cwd=tmp_path, **absent)
    note = (
        f"not compiler-checked: no Ascend compiler is installed in {tmp_path}, "
        f"which {toolchain.VARIABLE} names: run hwbench install-ascend"
    )
    assert (done.returncode, done.stdout.count("compiler-checked")) == (0, 1)
    assert f"3 results were {note}" in " ".join(done.stdout.split())
    assert [(r["notes"], r["builds"]) for r in results_in(tmp_path / "out.json")] == [
        ([note], [])
    ] * 3


def rejections(compiler, cases_and_launches):
    found = []
    for case, launch in cases_and_launches:
        try:
            compiler.check(launch)
        except hwbench.KernelFault as rejection:
            found.append(f"{case}: {rejection}")
    return found


@pytest.mark.parametrize(
    "case",
    [
        "attention[batch=1,seq=2048,heads=16,kv_heads=8,head_dim=128,dtype=bfloat16,grad=true]",
        "embedding[vocab=151936,dim=4096,tokens=16]",
        "embedding[vocab=9,dim=2,tokens=5000]",
        "rms_norm[rows=5000,cols=2,dtype=float32,grad=true]",
        "rope[batch=1,seq=8209,heads=1,head_dim=8]",
    ],
)
def test_the_shapes_that_the_chips_limits_are_there_for(npu, case):
    chip = npu.device.chip
    found = [(case, launch) for launch in launches(chip, case_of(case))]
    assert found
    assert rejections(chip.compiler, found) == []


def test_the_kernel_that_measures_the_ceiling_passes_the_compiler(npu):
    from hwbench_portable.triton_kernels.read import readers

    assert readers(npu.device)
    for read in readers(npu.device):
        with npu.device.observe() as seen:
            read(torch.ones(16384, device="npu"))
        assert seen.builds


@pytest.mark.slow
def test_the_portable_kernels_run_in_triton_ascends_own_interpreter(npu, tmp_path):
    packages = toolchain.folder() / f"lib/python3.{sys.version_info.minor}/site-packages"
    if not packages.is_dir() and not os.environ.get("HWBENCH_REQUIRE_TOOLCHAINS"):
        pytest.skip("the toolchain is for another Python than this one")
    done = command(
        *("run", "--backend", "npu", "--mode", "sim", "--json", tmp_path / "out.json"),
        PYTHONPATH=path_with(packages),
        HWBENCH_COMPILER_CHECKS="0",
    )
    report = hwbench.Report.model_validate_json((tmp_path / "out.json").read_text())
    assert report.environment.versions["triton"] == "3.2.0"
    for result in report.results:
        assert result.status == ("unsupported" if uses_fp8(result.case) else "passed"), done.stdout
    assert {result.op for result in report.results} == set(registry().ops)
