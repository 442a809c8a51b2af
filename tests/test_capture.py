"""A capture of a failing case fails again in the same way, and a right kernel passes it."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import hwbench
from environments import ROOT
from hwbench.capture.folders import without_uncaptured
from hwbench.core.settings import Tolerance
from hwbench.core.suites import suite_cases
from hwbench.plugins.registry import registry
from replaying import captured, replayed, untimed
from support import command, ggml_blocks, results_in, rms_norm, softmax, write
from test_gguf import IQ4_NL, save

SMALL = "softmax[rows=3,cols=17]"
KERNELS = """\
    import os, time

    def right(x):
        return x.float().softmax(-1).to(x.dtype)

    def wrong(x):
        return right(x) * 1.01

    def dies(x):
        os.abort()

    def hangs(x):
        time.sleep(100)
"""


def no_eps(x, weight, eps):
    return rms_norm(x, weight, 0.0)


def remembering():
    answers = {}
    return lambda x: answers.setdefault(x.data_ptr(), softmax(x))


def assumes_dense(x):
    return softmax(x.as_strided(x.shape, (x.shape[1], 1)))


def assumes_aligned(x):
    return softmax(x) * (x.data_ptr() % 16 == 0)


def wrong_gradient(x):
    y = softmax(x)
    return y.detach() + (y - y.detach()) * 2


def overruns(x, y):
    y.copy_(softmax(x))
    y.as_strided((1,), (1,), y.storage_offset() + y.numel()).zero_()


def scribbles(x):
    y = softmax(x)
    x[0, 0] = 0
    return y


@pytest.mark.parametrize(
    ("parameters", "make", "draw"),
    [
        ("", remembering, 1),
        ("layout=sliced", lambda: assumes_dense, 0),
        ("layout=misaligned", lambda: assumes_aligned, 0),
        ("grad=true", lambda: wrong_gradient, 0),
        ("values=nan", lambda: lambda x: softmax(x.nan_to_num()), 0),
        ("", lambda: overruns, 0),
        ("", lambda: scribbles, 0),
    ],
)
def test_the_failure_comes_back(tmp_path, parameters, make, draw):
    result, folder = captured(tmp_path, f"softmax[rows=3,cols=17,{parameters}]", make())
    assert f"draw: {draw}" in (folder / "capture.yaml").read_text()
    again = replayed(folder, make())
    assert (again.verdict, again.result.reason) == ("DIFFERENT", result.reason)
    assert again.differences
    assert replayed(folder, softmax).exit_status == 0


def test_a_failure_on_a_timed_call_comes_back(tmp_path):
    def tiring():
        calls = iter(range(10**6))
        return lambda x: softmax(x) * (next(calls) < 8)

    on = untimed(test="all")
    on.timer._has_ceilings = False
    result, folder = captured(tmp_path, SMALL, tiring(), on, timed=True)
    assert "timed call" in result.reason
    again = replayed(folder, tiring(), on)
    assert (again.result.reason, again.result.timing) == (result.reason, None)
    assert replayed(folder, softmax).differences[0].compared == 3 * 17 * 2


@pytest.mark.parametrize("op", registry().ops)
def test_a_capture_of_every_op_replays(tmp_path, op):
    def broken(**_):
        raise RuntimeError

    cases = suite_cases(registry().op(op), "edge")
    small = [case for case in cases if case["layout"] == "misaligned"][:1] or cases[:1]
    for case in small + [case for case in cases if case.parameters.get("grad")][:1]:
        result, folder = captured(tmp_path, case.id, broken)
        assert result.status == "crashed"
        assert replayed(folder, "torch").result.reason == ""


def test_a_capture_of_real_weights_does_without_their_file(tmp_path):
    blocks = ggml_blocks("IQ4_NL")[0]
    model = save(tmp_path / "model.gguf", {"w": (IQ4_NL, (10, 512), blocks.numpy())})
    _, folder = captured(tmp_path, f"dequantize[gguf={model},tensor=w]", lambda **_: None)
    model.unlink()
    assert torch.equal(
        load_file(folder / "inputs.safetensors")["blocks"].flatten(), blocks.flatten()
    )
    assert replayed(folder, "torch").exit_status == 0


def test_differing_bytes_within_the_bound_are_not_called_identical(tmp_path):
    _, folder = captured(tmp_path, "softmax[rows=8,cols=200,dtype=float32]", lambda x: x)
    outcome = replayed(folder, softmax)
    assert outcome.differences[0].differing > 0
    assert (outcome.verdict, outcome.exit_status) == ("WITHIN BOUND", 0)
    assert replayed(folder, lambda x: x.double().softmax(-1).float()).verdict == "IDENTICAL"


def test_an_overridden_bound_travels_with_the_capture(tmp_path):
    case, strict = "softmax[rows=8,cols=200,dtype=float32]", untimed(tolerance=Tolerance(1e-9, 0))
    _, folder = captured(tmp_path, case, softmax, strict)
    assert replayed(folder, softmax).verdict == "DIFFERENT"
    loose = untimed(tolerance=Tolerance(1e-3, 0))
    assert replayed(folder, softmax, loose).verdict == "WITHIN TOLERANCE"


def test_the_saved_values_are_the_ones_used(tmp_path):
    _, folder = captured(tmp_path, SMALL, lambda x: x)
    flipped = load_file(folder / "inputs.safetensors")["x"].flip(0)
    save_file({"x": flipped}, folder / "inputs.safetensors")
    with pytest.raises(hwbench.UsageError, match="not what softmax gives for the saved inputs"):
        replayed(folder, softmax)
    save_file({"y": flipped.double().softmax(-1).half()}, folder / "expected.safetensors")
    seen = []
    assert replayed(folder, lambda x: seen.append(x.clone()) or softmax(x)).exit_status == 0
    assert torch.equal(seen[0], flipped)


def test_buffers_must_be_those_of_the_case(tmp_path):
    _, folder = captured(tmp_path, SMALL, lambda x: x)
    manifest = folder / "capture.yaml"
    manifest.write_text(manifest.read_text().replace("rows=3", "rows=4"))
    with pytest.raises(hwbench.UsageError, match=r"x is an input, float16 \[3, 17\], here"):
        replayed(folder, softmax)


def test_version_1_stays_readable():
    folder = ROOT / "tests/data/capture-version-1"
    assert replayed(folder, no_eps).verdict == "DIFFERENT"
    outcome = replayed(folder, rms_norm)
    assert outcome.exit_status == 0
    assert [found.name for found in outcome.differences] == ["y", "grad_x", "grad_weight"]


def test_nothing_is_overwritten_and_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    _, first = captured(tmp_path, SMALL, lambda x: x)
    write(first / "capture.yaml", "mine")
    _, second = captured(tmp_path, SMALL, lambda x: x)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    with pytest.raises(hwbench.UsageError, match="MiB free"):
        captured(tmp_path, SMALL, lambda x: x)
    assert sorted(tmp_path.iterdir()) == [first, second]
    assert (first / "capture.yaml").read_text() == "mine"


def test_what_capture_refuses_before_it_starts(tmp_path):
    with pytest.raises(hwbench.UsageError, match="does not go with --ray"):
        hwbench.run(ray="auto", capture=tmp_path)
    with pytest.raises(hwbench.UsageError, match="it is not a folder"):
        hwbench.run(capture=write(tmp_path / "file", ""))


def test_from_the_run_to_the_replay(tmp_path):
    kernels = write(tmp_path / "kernels.py", KERNELS)
    report = hwbench.run(
        backend="cpu",
        case=SMALL,
        kernel=[f"{kernels}:right", f"{kernels}:wrong"],
        test="precision",
        capture=tmp_path / "failures",
    )
    (folder,) = (tmp_path / "failures").iterdir()
    assert report.results[1].diagnosis.capture == str(folder)
    assert without_uncaptured(report).results == report.results
    report.results[1].diagnosis.capture = None
    assert without_uncaptured(report).results == report.results[:1]

    named = [word for name in ("right", "wrong") for word in ("--kernel", f"kernels.py:{name}")]
    done = command("replay", "failures", "--backend", "cpu", *named, cwd=tmp_path)
    assert done.returncode == 1
    assert (done.stdout.count("DIFFERENT"), done.stdout.count("time:")) == (1, 1)
    assert done.stdout.index("time:") < done.stdout.index("DIFFERENT")


@pytest.mark.slow
def test_crashes_and_hangs_are_captured_and_contained(tmp_path):
    write(tmp_path / "kernels.py", KERNELS)
    common = ["--backend", "cpu", "--test", "precision", "--timeout", 8]
    common += ["--kernel", "kernels.py:dies", "--kernel", "kernels.py:hangs"]
    command("run", *common, "--case", SMALL, "--json", "out.json", "--capture", ".", cwd=tmp_path)
    died, hung = (result["diagnosis"]["capture"] for result in results_in(tmp_path / "out.json"))
    assert replayed(tmp_path / hung, softmax).exit_status == 0
    done = command("replay", died, *common, cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "1 crashed, 1 timeout")


@pytest.mark.slow
def test_a_case_that_cannot_be_captured_keeps_its_result(tmp_path):
    source = """\
        import resource, signal

        def fills_the_disk(x):
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            return x
    """
    report = hwbench.run(
        backend="cpu",
        case=[SMALL, "softmax[rows=30,cols=100]"],
        kernel=f"{write(tmp_path / 'kernel.py', source)}:fills_the_disk",
        test="precision",
        jobs=2,
        capture=tmp_path / "saved",
    )
    small, large = report.results
    assert (large.status, large.diagnosis.capture) == ("failed", None)
    assert large.notes[0].startswith("not captured: ")
    assert list(map(str, (tmp_path / "saved").iterdir())) == [small.diagnosis.capture]
