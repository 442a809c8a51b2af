"""Replaying the buffers that another program dumped."""

import runpy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from environments import ROOT, copy_of
from hwbench import UsageError
from hwbench.capture.shapes import shape_fault
from hwbench.core.dtypes import DTYPES
from hwbench.core.settings import Settings
from hwbench.core.suites import suite_cases
from hwbench.plugins.registry import registry
from hwbench.plugins.user_files import UserFiles
from hwbench.report.terminal.replay import show
from hwbench.runner.replay import replay_folder
from hwbench.worker.bench import Bench
from hwbench.worker.loading import load_kernel
from replaying import X, dump, replayed, scale, untimed
from support import write
from toolchains import need_cross_compiler, need_host_compiler

IN_PLACE = ("output,", "inplace, file: x.bin,")


@pytest.fixture
def examples(tmp_path):
    folder = copy_of(ROOT / "examples/replay", tmp_path / "replay")
    runpy.run_path(str(folder / "dump.py"), run_name="__main__")
    return folder


def nudged(index):
    def kernel(x, factor):
        y = x * factor
        y.view(torch.int32)[index] += 1
        return y

    return kernel


def test_one_bit_is_different_and_is_located(tmp_path, capsys):
    assert replayed(dump(tmp_path), scale).verdict == "IDENTICAL"
    outcome = replayed(tmp_path, nudged((1, 0, 2)), untimed(test="all"))
    show(outcome)
    printed = capsys.readouterr().out
    assert (outcome.exit_status, outcome.result.timing) == (1, None)
    assert "y: 1 of 96 bytes differ" in printed
    assert "byte 56: y[1, 0, 2] is 28.000002 (0x41e00001), expected 28 (0x41e00000)" in printed
    assert printed.endswith("DIFFERENT\n")


def test_a_zero_of_the_other_sign_is_different(tmp_path):
    assert replayed(dump(tmp_path), lambda x, factor: -(0 - x * factor)).verdict == "DIFFERENT"


@pytest.mark.parametrize(
    ("ignore", "left_out"),
    [
        ("{axis: -1, at: 3}", 24),
        ("{axis: -1, at: -1}", 24),
        ("{axis: 2, at: [3, {from: 2, to: 3}]}", 48),
        ("[{axis: 2, at: 3}, {axis: 0, at: 0}]", 60),
    ],
)
def test_ignored_positions_may_hold_anything(tmp_path, ignore, left_out):
    dump(tmp_path, "y.bin", f"y.bin, ignore: {ignore}")
    outcome = replayed(tmp_path, nudged((..., 3)))
    (found,) = outcome.differences
    assert (outcome.verdict, found.compared, found.ignored) == (
        "IDENTICAL",
        96 - left_out,
        left_out,
    )
    assert replayed(tmp_path, nudged((1, 1, 1))).verdict == "DIFFERENT"


def test_ignoring_everything_is_no_pass(tmp_path):
    with pytest.raises(UsageError, match="nothing to compare"):
        replayed(dump(tmp_path, "y.bin", "y.bin, ignore: {axis: 0, at: [0, 1]}"), scale)


def test_a_tolerance_passes_without_the_word_identical(tmp_path, capsys):
    outcome = replayed(dump(tmp_path, more="rtol: 1e-3"), nudged((1, 1, 1)))
    show(outcome)
    printed = capsys.readouterr().out
    assert (outcome.exit_status, "IDENTICAL" in printed) == (0, False)
    assert "1 of 96 bytes differ" in printed
    for factor in (1.002, torch.nan):
        assert replayed(tmp_path, lambda x, f=factor, **_: x * 2 * f).verdict == "DIFFERENT"


@pytest.mark.parametrize(
    ("dtype", "expected", "got", "tolerance", "verdict"),
    [
        ("float16", 65504, torch.inf, "rtol: 1e-5", "DIFFERENT"),
        ("float16", 65504, torch.inf, "atol: 16", "WITHIN TOLERANCE"),
        ("int64", 2**60, 2**60 + 100, "atol: 0.5", "DIFFERENT"),
        ("int64", 2**50, 2**50 + 1, "atol: 1", "WITHIN TOLERANCE"),
    ],
)
def test_a_tolerance_at_the_end_of_a_range(tmp_path, dtype, expected, got, tolerance, verdict):
    y = f"role: output, dtype: {dtype}, shape: [1], expected: y.npy, {tolerance}"
    write(tmp_path / "capture.yaml", f"version: 1\nbuffers:\n  y: {{{y}}}")
    np.save(tmp_path / "y.npy", np.array([expected], dtype))
    assert replayed(tmp_path, lambda y: y.fill_(got)).verdict == verdict


def test_one_later_call_that_differs_is_enough(tmp_path):
    def flaky():
        calls = iter(range(100))
        return lambda x, factor: (nudged((1, 1, 1)) if next(calls) == 2 else scale)(x, factor)

    assert replayed(dump(tmp_path), flaky()).verdict == "DIFFERENT"
    assert replayed(dump(tmp_path, more="rtol: 1e-3"), flaky()).verdict == "WITHIN TOLERANCE"


def test_integers_take_only_their_own_tolerance(tmp_path):
    def off_by_one(x, factor):
        return (x * factor).view(torch.int32) + 1

    integers = ("output, dtype: float32", "output, dtype: int32")
    assert replayed(dump(tmp_path, *integers, "atol: 5"), off_by_one).verdict == "DIFFERENT"
    dump(tmp_path, integers[0], integers[1] + ", atol: 1")
    assert replayed(tmp_path, off_by_one).verdict == "WITHIN TOLERANCE"


def skips_a_row(x, factor, y):
    y[0] = x[0] * factor


def overruns(x, factor, y):
    y.copy_(x * factor)
    y.as_strided((1,), (1,), y.storage_offset() + y.numel()).zero_()


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (skips_a_row, "12 never written"),
        (overruns, "wrote outside y"),
        (lambda x, factor: x.mul_(factor), "changed its input x"),
        (lambda x, factor: (x * factor).double(), "dtype torch.float64"),
    ],
)
def test_faults(tmp_path, capsys, kernel, said):
    outcome = replayed(dump(tmp_path), kernel)
    show(outcome)
    assert (outcome.verdict, said in capsys.readouterr().out) == ("DIFFERENT", True)


def test_an_output_that_equals_the_poison_must_still_be_written(tmp_path):
    dump(tmp_path, "output, dtype: float32", "output, dtype: uint8")
    (tmp_path / "y.bin").write_bytes(b"\xa5" * 24)
    assert replayed(tmp_path, lambda x, factor, y: None).verdict == "DIFFERENT"


def test_declining_is_no_pass(tmp_path):
    def declines(x, factor):
        raise NotImplementedError

    assert replayed(dump(tmp_path), declines).exit_status == 2


def test_timing_restores_what_is_changed_in_place(tmp_path):
    seen = []

    def kernel(x, y, factor):
        seen.append(torch.equal(x, y))
        y *= factor

    outcome = replayed(dump(tmp_path, *IN_PLACE), kernel, untimed(test="all"))
    assert outcome.verdict == "IDENTICAL"
    assert len(seen) > len(outcome.result.timing.samples_us) > 0
    assert all(seen)


@pytest.mark.parametrize(
    "array", [X, np.asfortranarray(X), X.astype(">f4"), np.asfortranarray(X.astype(">f4"))]
)
def test_npy_in_any_order(tmp_path, array):
    np.save(dump(tmp_path, "x.bin", "x.npy") / "x.npy", array)
    assert replayed(tmp_path, scale).verdict == "IDENTICAL"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [[], [3]])
def test_every_dtype_in_every_format(tmp_path, dtype, shape):
    tensor = torch.ones(shape).to(getattr(torch, dtype))
    words = tensor.view(getattr(torch, f"uint{8 * tensor.element_size()}")).numpy()
    words.tofile(tmp_path / "a.bin")
    np.save(tmp_path / "b.npy", words if dtype.startswith(("bf", "float8")) else tensor.numpy())
    save_file({"layer.0": tensor}, tmp_path / "c.safetensors")
    common = f"dtype: {dtype}, shape: {shape}"
    write(
        tmp_path / "capture.yaml",
        f"""\
        version: 1
        buffers:
          a: {{role: input, {common}, file: a.bin}}
          b: {{role: output, {common}, expected: b.npy}}
          c: {{role: output, {common}, expected: "c.safetensors:layer.0", atol: 0.5}}
        """,
    )
    zeros = torch.zeros(shape).to(tensor.dtype)
    assert replayed(tmp_path, lambda a: (a, a)).verdict == "IDENTICAL"
    assert replayed(tmp_path, lambda a: (zeros, a)).verdict == "DIFFERENT"
    assert replayed(tmp_path, lambda a: (a, zeros)).verdict == "DIFFERENT"


def test_an_ops_kernel_on_a_dump(tmp_path):
    x = torch.randn(2, 8)
    y = x * x.square().mean(-1, keepdim=True).rsqrt()
    save_file({"x": x, "weight": torch.ones(8), "y": y}, tmp_path / "all.safetensors")
    manifest = """\
        version: 1
        op: rms_norm
        rtol: 1e-5
        buffers:
          x: {role: input, dtype: fp32, shape: [2, 8], file: all.safetensors}
          weight: {role: input, dtype: fp32, shape: [8], file: all.safetensors}
          y: {role: output, dtype: fp32, shape: [2, 8], expected: all.safetensors}
    """.rstrip(" ")
    write(tmp_path / "capture.yaml", manifest + "        scalars: {eps: 0}")
    assert replayed(tmp_path, "torch").exit_status == 0
    for more, cause in (
        ("", "eps is missing"),
        ("scalars: {eps: '0'}", "eps must be of type float"),
    ):
        write(tmp_path / "capture.yaml", manifest + f"        {more}")
        with pytest.raises(UsageError, match=cause):
            replayed(tmp_path, "torch")


def rms_norm_dump(folder, weight=8, y=8):
    tensors = {"x": torch.ones(2, 8), "weight": torch.ones(weight), "y": torch.ones(2, y)}
    save_file(tensors, folder / "all.safetensors")
    manifest = f"""\
        version: 1
        op: rms_norm
        scalars: {{eps: 0}}
        buffers:
          x: {{role: input, dtype: fp32, shape: [2, 8], file: all.safetensors}}
          weight: {{role: input, dtype: fp32, shape: [{weight}], file: all.safetensors}}
          y: {{role: output, dtype: fp32, shape: [2, {y}], expected: all.safetensors}}
    """
    write(folder / "capture.yaml", manifest)
    return folder


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"weight": 7}, r"reference cannot take x \[2, 8\], weight \[7\]"),
        ({"y": 7}, r"y is \[2, 7\] here, but rms_norm makes it \[2, 8\]"),
    ],
)
def test_shapes_that_do_not_go_together_are_the_manifests_fault(tmp_path, sizes, cause):
    with pytest.raises(UsageError, match=f"capture.yaml: .*{cause}"):
        replayed(rms_norm_dump(tmp_path, **sizes), "torch")


def test_with_shapes_that_go_together_the_kernel_is_blamed(tmp_path):
    folder = rms_norm_dump(tmp_path)
    assert replayed(folder, lambda x, weight, eps: x @ x).verdict == "CRASHED"
    assert replayed(folder, lambda x, weight, eps: x[:1] + 0).verdict == "DIFFERENT"


@pytest.mark.parametrize("name", registry().ops)
def test_no_listed_case_has_its_shapes_blamed(name):
    op = registry().op(name)
    for case in suite_cases(op, "smoke") + suite_cases(op, "edge")[::7]:
        assert shape_fault(op, op.arguments(case), op.outputs(case)) is None, case.id


def test_a_list_of_inputs(tmp_path):
    item = "{role: input, dtype: float32, shape: [2, 3, 4], file: %s}"
    listed = f"  parts[1]: {item % 'y.bin'}\n  parts[0]: {item % 'x.bin'}\n  x:"
    outcome = replayed(dump(tmp_path, "  x:", listed), lambda parts, **_: 2 * (parts[1] - parts[0]))
    assert outcome.verdict == "IDENTICAL"


def test_a_list_of_outputs(tmp_path):
    first = "  y[0]: {role: output, dtype: float32, shape: [2, 3, 4], expected: x.bin}\n  y[1]:"
    dump(tmp_path, "  y:", first)
    assert replayed(tmp_path, lambda x, factor: [x + 0, x * factor]).verdict == "IDENTICAL"
    assert replayed(tmp_path, lambda x, factor, y: y[0].copy_(x)).verdict == "DIFFERENT"


def test_scratch_space_too_large_for_memory_is_not_allocated(tmp_path):
    scratch = "  s: {role: output, dtype: float64, shape: [1e12], ignore: all}\nscalars:"
    with pytest.raises(UsageError, match="GiB of memory"):
        replayed(dump(tmp_path, "scalars:", scratch), scale)


@pytest.mark.parametrize("kernel", ["mine.py:f", "mine:f", "mine.hip:f"])
def test_a_manifest_cannot_run_source_code(tmp_path, monkeypatch, capsys, kernel):
    monkeypatch.chdir(dump(tmp_path, more=f"op: softmax\nkernel: {kernel}"))
    write(tmp_path / "mine.py", "open('ran', 'w')")
    assert replay_folder(tmp_path, (), Settings("cpu")) == 2
    assert "only when you name it" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_the_cuda_example_in_torch(examples):
    assert replayed(examples / "cuda", f"{examples}/cuda/blend.py:blend").verdict == "IDENTICAL"


@pytest.mark.sim
def test_it_says_whether_the_chips_compiler_saw_the_kernel(examples, monkeypatch, capsys):
    need_host_compiler()
    need_cross_compiler()
    source = examples / "hip/row_means.hip"
    for checks, said in (("0", "not compiler-checked: HWBENCH"), ("1", " registers, ")):
        monkeypatch.setenv("HWBENCH_COMPILER_CHECKS", checks)
        show(replayed(source.parent, f"{source}:row_means", Bench(Settings("rocm", "sim"))))
        assert said in capsys.readouterr().out


def test_a_run_sends_a_source_file_to_replay():
    with pytest.raises(UsageError, match="hwbench replay"):
        load_kernel(UserFiles("cpu"), "k.hip:image::blur")


def test_the_hip_example_in_simulation(examples):
    need_host_compiler()
    on, source = untimed("rocm", "sim", test="all"), examples / "hip/row_means.hip"
    outcome = replayed(source.parent, f"{source}:row_means", on)
    assert (outcome.exit_status, outcome.result.timing) == (0, None)
    wrong = write(examples / "wrong.hip", source.read_text().replace("sum / cols", "sum / 199"))
    assert replayed(source.parent, f"{wrong}:row_means", on).verdict == "DIFFERENT"
    manifest = source.with_name("capture.yaml")
    manifest.write_text(manifest.read_text().replace("int32", "int64"))
    with pytest.raises(UsageError, match="64 bits"):
        replayed(source.parent, f"{source}:row_means", on)


@pytest.mark.cuda
def test_the_cuda_example_on_a_gpu(examples):
    on = untimed("cuda", test="all")
    outcome = replayed(examples / "cuda", f"{examples}/cuda/blend.cu:blend", on)
    assert outcome.verdict == "IDENTICAL"
    assert outcome.result.timing.samples_us
