"""The window stage: its definition, what its bound can show, and its kernels' special paths."""

import re
import subprocess
import sys
from itertools import product

import pytest
import torch
from torch.nn import functional

import hwbench
from hwbench.plugins.registry import registry
from hwbench.verify.problem import Problem
from hwbench_portable.torch_kernels.image import swin_stage
from hwbench_references import swin_stage as definition
from support import bench, case_of, command, evaluate
from toolchains import need_host_compiler

SHIFTED = "swin_stage[height=4,width=10,shift_y=6,shift_x=2]"


def arguments_of(text):
    problem = Problem(registry().op("swin_stage"), case_of(text), 0, bench().device)
    return problem.arguments | problem.values(0)


def read(image, row, column):
    def bounced(at, size):
        return at if 0 <= at < size else bounced(-at if at < 0 else 2 * size - 2 - at, size)

    return image[bounced(row, image.shape[0]), bounced(column, image.shape[1])]


def one_token(row, column, x, shift, **w):
    down, right = (row + shift[0]) % 8, (column + shift[1]) % 8
    places = [(r, c) for r in range(8) for c in range(8)]
    places += [(-1, c) for c in range(8)] + [(8, c) for c in range(8)]
    places += [(r, -1) for r in range(8)] + [(r, 8) for r in range(8)]
    seen = torch.stack([read(x, row - down + r, column - right + c) for r, c in places])
    normed, query = functional.rms_norm(seen, (64,), w["attn_norm"], 1e-6), 8 * down + right
    heads = []
    for head, channels in enumerate([slice(32), slice(32, 64)]):
        k, v = normed @ w["w_qk"][:, channels], normed @ w["w_v"][:, channels]
        heads.append((k @ k[query] / 32**0.5 + w["bias"][head, query]).softmax(0) @ v)
    token = x[row, column] + torch.cat(heads) @ w["w_out"]
    hidden = functional.rms_norm(token, (64,), w["mlp_norm"], 1e-6) @ w["w1"]
    return token + functional.gelu(hidden, approximate="tanh") @ w["w2"]


def test_the_reference_is_the_definition_pixel_by_pixel(monkeypatch):
    monkeypatch.setattr(definition, "_WINDOWS_AT_ONCE", 3)
    given = {n: v if n == "shift" else v.double() for n, v in arguments_of(SHIFTED).items()}
    tokens, merged, passed, rest, half = hwbench.reference("swin_stage", **given)
    for row, column in product(range(4), range(10)):
        token = one_token(row, column, **given)
        torch.testing.assert_close(tokens[row, column], token)
        logits, colour = token @ given["w_filter"], given["colour"][..., :3]
        near = [read(colour, row + r, column + c) for r in (-1, 0, 1) for c in (-1, 0, 1)]
        kept = logits[9:].sigmoid() * (logits[:9].softmax(0) @ torch.stack(near))
        torch.testing.assert_close(passed[row, column, :3], kept)
        torch.testing.assert_close(rest[row, column, :3], colour[row, column] - kept)
    for row, column in product(range(2), range(5)):
        group = slice(2 * row, 2 * row + 2), slice(2 * column, 2 * column + 2)
        torch.testing.assert_close(merged[row, column], tokens[group].flatten() @ given["w_merge"])
        torch.testing.assert_close(half[row, column, :3], rest[group].mean((0, 1))[:3])


@pytest.mark.parametrize("output", [2, 3, 4])
def test_channel_3_alone_is_left_out(output):
    def with_nan_in(channel):
        def kernel(**given):
            outputs = swin_stage(**given)
            outputs[output][..., channel] = torch.nan
            return outputs

        return evaluate("swin_stage[height=4,width=4]", kernel).status

    assert [with_nan_in(2), with_nan_in(3)] == ["failed", "passed"]


@pytest.mark.parametrize(
    ("weight", "zeroed", "error"),
    [
        ("w_qk", "w2", 0.005),
        ("w_v", "w2", 0.01),
        ("w1", "w_out", 0.005),
        ("w_merge", "both", 0.002),
    ],
)
def test_a_small_error_in_each_step_shows(weight, zeroed, error):
    def kernel(**given):
        return swin_stage(**given | {weight: (given[weight].float() * (1 + error)).half()})

    assert evaluate(f"swin_stage[height=8,width=16,zeroed={zeroed}]", kernel).status == "failed"


@pytest.mark.parametrize(
    ("given", "reason"), [("width=7", "must be even"), ("shift_x=3", "0, 2, 4 or 6")]
)
def test_odd_sizes_and_shifts_are_refused(given, reason):
    with pytest.raises(hwbench.UsageError, match=reason):
        case_of(f"swin_stage[{given}]")


@pytest.mark.sim
def test_the_fused_kernels_refuse_what_they_would_misread():
    call, given = hwbench.open_backend("npu", mode="sim").ops.swin_stage, arguments_of(SHIFTED)
    for change, reason in [
        ({"shift": (1, 0)}, "shift must be"),
        ({"x": given["x"][:3]}, "even sides"),
        ({"w1": given["w2"]}, r"expected shape \[64, 256\]"),
    ]:
        with pytest.raises(ValueError, match=reason):
            call(**given | change)
    with pytest.raises(NotImplementedError, match="float16"):
        call(**{n: v if n == "shift" else v.float() for n, v in given.items()})


@pytest.mark.sim
def test_a_program_can_take_several_windows(monkeypatch):
    on = bench("npu", "sim")
    on.function("swin_stage", "triton")
    monkeypatch.setitem(on.device.limits, "programs", 3)
    assert evaluate(SHIFTED, "triton", on).status == "passed"


@pytest.mark.sim
def test_the_transposed_products_that_hopper_takes():
    result = evaluate(SHIFTED, "triton", bench("cuda", "sim", "sm_90"))
    assert result.status == "passed", result.reason


@pytest.mark.slow
def test_torch_compile_takes_the_peer_whole():
    result = evaluate(SHIFTED, "torch-compile")
    assert result.status == "passed", result.reason


@pytest.mark.sim
@pytest.mark.parametrize("target", ["gfx1201", "gfx1100", "gfx942"])
def test_the_hip_kernel_in_each_matrix_layout(target):
    need_host_compiler()
    assert evaluate(SHIFTED, "hip", bench("rocm", "sim", target)).status == "passed"


_BUILD_FOR_SM_90 = """
import subprocess, sys, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from hwbench_portable.triton_kernels.swin_stage import _kernel

constants, options = {constants}, {options}
kinds = ["*fp16"] * 17 + ["i32"] * 4 + ["constexpr"] * 3
aligned = {{(at,): [["tt.divisibility", 16]] for at in range(17)}}
source = ASTSource(_kernel, dict(zip(_kernel.arg_names, kinds)), constants, aligned)
built = triton.compile(source, GPUTarget("cuda", 90, 32), options)
open(sys.argv[1], "wb").write(built.asm["cubin"])
tool = triton.knobs.nvidia.cuobjdump.path
subprocess.run([tool, "-res-usage", "-sass", sys.argv[1]], check=True)
"""


@pytest.fixture(scope="module")
def sm_90_build(tmp_path_factory):
    """The launch's warps, and the kernel's resources and machine code as text."""
    from launches import chip_of, launches

    (launch,) = launches(chip_of("cuda", "sm_90"), case_of("swin_stage[height=540,width=960]"))
    constants = {name: launch["arguments"][name] for name in ("STEP", "ONE_EACH", "TRANSPOSED")}
    script = _BUILD_FOR_SM_90.format(constants=constants, options=launch["options"])
    arguments = [sys.executable, "-c", script, tmp_path_factory.mktemp("swin") / "kernel.cubin"]
    listing = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    return launch["options"]["num_warps"], listing


@pytest.mark.sim
@pytest.mark.slow
def test_three_programs_fit_an_sm_90_multiprocessor(sm_90_build):
    warps, listing = sm_90_build
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", listing).groups())
    assert stack == 0
    assert 3 * warps * 32 * (registers + -registers % 8) <= 65536


@pytest.mark.sim
@pytest.mark.slow
def test_no_wgmma_has_the_shape_that_ptxas_12_8_miscompiles(sm_90_build):
    assert set(re.findall(r"HGMMA\.64x(\d+)x", sm_90_build[1])) == {"32", "64"}


@pytest.mark.cuda
def test_the_triton_kernel_as_built_by_tritons_own_ptxas(monkeypatch):
    """In a fresh process, since torch.compile may switch this one to torch's ptxas."""
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    case = "swin_stage[height=128,width=256,shift_y=4,shift_x=2]"
    options = ("--backend", "cuda", "--kernel", "triton", "--test", "precision")
    finished = command("run", "--case", case, *options)
    assert finished.returncode == 0 and "1 passed" in finished.stdout, finished.stdout
