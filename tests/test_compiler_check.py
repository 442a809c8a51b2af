"""The simulator's compiler hook, with a stand-in toolchain: our own Python and a small adapter."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

import hwbench_portable
from hwbench.core.settings import Settings
from hwbench.worker.bench import Bench
from hwbench_portable.compiler import Compiler, Toolchain, process
from support import evaluate, write

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.sim

CASE = "softmax[rows=2,cols=8,dtype=float32]"
# It logs each launch that reaches it, as the JIT specialised it, and does what a name asks for.
ADAPTER = """
    import json, os, pathlib, subprocess, sys
    import triton.compiler
    from triton.backends.compiler import GPUTarget

    here = pathlib.Path(__file__).parent

    def compile(source, target, options, **_):
        if (here / "broken").exists():
            raise ValueError("no licence")
        if source.name == "canary":
            return
        aligned = [path[0] for path, hints in source.attrs.items() if "divisibility" in str(hints)]
        seen = [os.getpid(), "torch" in sys.modules, source.signature, aligned]
        with (here / "log").open("a") as log:
            print(json.dumps(seen), file=log)
        print("a compiler may print")
        if options["num_warps"] == 1:
            raise triton.OutOfResources(2, 1, "registers")
        if options["num_warps"] == 2:
            raise RuntimeError("integer overflow")
        if options["num_warps"] == 8:
            os.abort()
        if options["num_warps"] == 16:
            os.kill(os.getpid(), 9)
        if options["num_warps"] == 32:
            sleeping = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            (here / "child").write_text(str(sleeping.pid))
            sleeping.wait()

    def build(warm_up, target):
        triton.compiler.compile = compile
        warm_up(GPUTarget("hip", "gfx942", 64))
        return {"registers": 24, "shared_bytes": 2048, "spills": 0}
"""
KERNEL = """
    import triton
    import triton.language as tl

    SHIFT = tl.constexpr(0.0)

    @triton.jit
    def powers(x):
        return tl.exp(x - tl.max(x, 0) + SHIFT)

    @triton.jit
    def kernel(x, y, cols, BLOCK: tl.constexpr):
        at = tl.program_id(0) * cols + tl.arange(0, BLOCK)
        inside = tl.arange(0, BLOCK) < cols
        p = powers(tl.load(x + at, mask=inside, other=float("-inf")))
        tl.store(y + at, p / tl.sum(p, 0), mask=inside)
"""


class StandIn:
    def __init__(self, folder):
        self.folder, self._edits = folder, 0
        adapter = write(folder / "adapter.py", ADAPTER)
        packages = str(Path(triton.__file__).parents[1])
        self.toolchain = Toolchain("acme 1.0", Path(sys.executable), adapter, (packages,))

    def bench(self, target="chip", **changes):
        """A new one remembers nothing but what is on the disk."""
        on = Bench(Settings("cuda", "sim"))
        compiler = Compiler(target, lambda: replace(self.toolchain, **changes))
        on.device = hwbench_portable.simulate(replace(on.device.chip, compiler=compiler))
        return on

    def kernel(self, old="", new=""):
        self._edits += 1
        path = write(self.folder / f"k{self._edits}.py", KERNEL.replace(old, new))
        exec(compile(path.read_text(), path, "exec"), names := {"__name__": path.stem})
        return names["kernel"]

    def softmax(self, old="", new="", **options):
        kernel = self.kernel(old, new)
        return lambda x, y: kernel[(len(x),)](x, y, x.shape[1], 16, **options)

    def log(self):
        path = self.folder / "log"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


@pytest.fixture(scope="module")
def _stand_in(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("toolchain"))


@pytest.fixture
def acme(_stand_in, monkeypatch, tmp_path):
    monkeypatch.setenv("HWBENCH_COMPILER_CHECKS", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (_stand_in.folder / "log").unlink(missing_ok=True)
    return _stand_in


def test_a_result_carries_what_the_compiler_said(acme):
    result = evaluate(CASE, acme.softmax(), acme.bench())
    assert (result.status, result.notes) == ("passed", [])
    assert [build.model_dump(exclude_none=True) for build in result.builds] == [
        {"function": "kernel", "compiler": "acme 1.0", "configuration": "BLOCK=16"}
        | {"registers": 24, "shared_bytes": 2048, "spills": 0}
    ]


def test_a_wrong_answer_still_says_that_it_compiled(acme):
    result = evaluate(CASE, acme.softmax("p / tl.sum(p, 0)", "p"), acme.bench())
    assert (result.status, [build.compiler for build in result.builds]) == ("failed", ["acme 1.0"])


def test_one_process_without_torch_sees_each_specialisation_once(acme):
    kernel, device, x = acme.kernel(), acme.bench().device, torch.zeros(40)
    with device.observe():
        for tensor, cols in ((x, 3), (x[4:], 5), (x, 16), (x, 1), (x[1:], 3), (x.half(), 3)):
            kernel[(1,)](tensor.float() if tensor.itemsize == 2 else tensor, tensor, cols, 16)
    log = acme.log()
    assert [(types["y"], types["cols"], aligned) for _, _, types, aligned in log] == [
        ("*fp32", "i32", [0, 1]),
        ("*fp32", "i32", [0, 1, 2]),
        ("*fp32", "constexpr", [0, 1]),
        ("*fp32", "i32", []),
        ("*fp16", "i32", [0, 1]),
    ]
    assert {(pid, has_torch) for pid, has_torch, *_ in log} == {(log[0][0], False)}


def test_the_cache_is_used_until_something_that_matters_changes(acme, tmp_path):
    def asks(kernel, on):
        before = len(acme.log())
        assert evaluate(CASE, kernel, on).builds
        return len(acme.log()) - before

    assert asks(acme.softmax(), acme.bench()) == 1
    assert asks(acme.softmax(), acme.bench()) == 0
    assert asks(acme.softmax("    SHIFT =", "    UNUSED = 1\n    SHIFT ="), acme.bench()) == 0
    assert asks(acme.softmax("+ SHIFT", "- SHIFT"), acme.bench()) == 1
    assert asks(acme.softmax("(0.0)", "(0.5)"), acme.bench()) == 1
    assert asks(acme.softmax(num_stages=1), acme.bench()) == 1
    assert asks(acme.softmax(), acme.bench("another chip")) == 1
    assert asks(acme.softmax(), acme.bench(name="acme 1.1")) == 1
    for damage in ('{"accep', "[]"):
        for entry in tmp_path.glob("hwbench/compiler/*"):
            entry.write_text(damage)
        assert asks(acme.softmax(), acme.bench()) == 1


def test_a_cache_that_cannot_be_written_does_no_harm(acme, tmp_path):
    (tmp_path / "hwbench").touch()
    assert evaluate(CASE, acme.softmax(), acme.bench()).builds


@pytest.mark.parametrize(("warps", "quote"), [(2, "integer overflow"), (8, "crashed with SIGABRT")])
def test_a_rejection_or_a_crash_fails_and_cannot_be_swallowed(acme, warps, quote):
    bad, good, on = acme.softmax(num_warps=warps), acme.softmax(), acme.bench()

    def kernel(x, y):
        try:
            bad(x, y)
        except Exception:
            good(x, y)

    result = evaluate(CASE, kernel, on)
    assert result.status == "failed"
    assert result.reason.startswith("kernel is rejected for chip by acme 1.0: ")
    assert quote in result.reason
    assert evaluate(CASE, good, on).builds


@pytest.mark.parametrize(("warps", "status"), [(1, "passed"), (2, "failed")])
def test_an_autotuner_goes_by_the_errors_class_and_not_its_words(acme, warps, status):
    configs = [triton.Config({"BLOCK": 16}, num_warps=count) for count in (warps, 4)]
    kernel = triton.autotune(configs, [])(acme.kernel())
    # The second time, the answers come from the cache.
    for on in (acme.bench(), acme.bench()):
        assert evaluate(CASE, lambda x, y: kernel[(2,)](x, y, 8), on).status == status


def assert_unchecked(result, cause):
    assert (result.status, result.builds) == ("passed", [])
    assert [note for note in result.notes if cause in note] == result.notes != []
    assert result.notes[0].startswith("not compiler-checked: ")


def test_a_killed_compiler_gives_no_verdict_and_one_unchecked_launch_is_enough(acme, tmp_path):
    killed, good = acme.softmax(num_warps=16), acme.softmax()
    result = evaluate(CASE, lambda x, y: [f(x, y) for f in (good, killed, good)], acme.bench())
    assert_unchecked(result, "ended with status -9")
    assert len(list(tmp_path.glob("hwbench/compiler/*"))) == 1


def test_a_compiler_that_hangs_is_ended_with_its_children(acme, monkeypatch):
    on = acme.bench()
    assert evaluate(CASE, acme.softmax(), on).builds
    monkeypatch.setattr(process, "TIMEOUT_S", 2)
    # The trial of the toolchain that follows has to start a process, which takes longer.
    monkeypatch.setattr(Compiler, "require_working", lambda self: None)
    assert_unchecked(evaluate(CASE, acme.softmax(num_warps=32), on), "no answer in 2 s")
    child = int((acme.folder / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_broken_toolchain_is_not_the_kernels_fault(acme, tmp_path):
    broken = StandIn(tmp_path / "broken")
    (broken.folder / "broken").touch()
    for on, cause in (
        (broken.bench(), "acme 1.0 is broken: ValueError: no licence"),
        (acme.bench(python=tmp_path / "gone"), "No such file"),
    ):
        assert_unchecked(evaluate(CASE, acme.softmax(), on), cause)
        ((part, works, detail),) = on.device.findings()
        assert (part, works, cause in detail) == ("compiler check", False, True)
    assert not (tmp_path / "hwbench").exists()


def test_checks_can_be_switched_off(acme, monkeypatch):
    monkeypatch.setenv("HWBENCH_COMPILER_CHECKS", "0")
    result = evaluate(CASE, acme.softmax(num_warps=2), acme.bench())
    assert_unchecked(result, "HWBENCH_COMPILER_CHECKS is 0")
    assert acme.log() == []


def test_a_constant_that_cannot_be_sent_leaves_the_launch_unchecked(acme):
    kernel = acme.kernel("BLOCK: tl.constexpr", "BLOCK: tl.constexpr, TAG: tl.constexpr")
    result = evaluate(CASE, lambda x, y: kernel[(2,)](x, y, 8, 8, object()), acme.bench())
    assert_unchecked(result, "the type object cannot be passed on")


def test_postponed_annotations_and_tritons_own_interpreter_switch(acme, monkeypatch):
    postponed = acme.softmax(
        "import triton\n", "from __future__ import annotations; import triton\n"
    )
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    for kernel in (postponed, acme.softmax()):
        result = evaluate(CASE, kernel, acme.bench())
        assert (result.status, len(result.builds)) == ("passed", 1), result.reason


def test_a_chip_without_a_compiler_says_so(acme):
    on = acme.bench()
    on.device = hwbench_portable.simulate(hwbench_portable.Chip("acme1"))
    assert_unchecked(evaluate(CASE, acme.softmax(), on), "the target acme1 has no compiler")
