"""Only a kernel's own doing becomes its status, and a run that showed nothing is no success."""

import importlib
from dataclasses import replace

import pytest
import torch

import hwbench
from hwbench.core.phases import PhaseError
from hwbench.core.settings import Settings
from hwbench.plan.steps import Step
from hwbench.plugins.registry import registry
from hwbench.runner.gaps import gaps
from hwbench.worker.bench import Bench
from made_up import invoke, result
from support import case_of, command, evaluate, install, path_with, softmax, write

SMALL, WITH_GRADIENT = "softmax[rows=4,cols=8]", "softmax[rows=4,cols=8,grad=true]"


def declines(*_, **__):
    raise NotImplementedError("not this one")


@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        (declines, "unsupported"),
        (lambda x: (x & x).softmax(-1), "crashed"),
        (lambda x: torch.nn.functional.interpolate(x[None], size=3, mode="bilinear"), "crashed"),
        (lambda x: torch.nn.Module()(x), "crashed"),
    ],
)
def test_only_the_kernels_own_raise_declines(kernel, status):
    assert evaluate(SMALL, kernel).status == status


def test_an_installed_library_declines_only_if_it_is_the_kernel(tmp_path, monkeypatch):
    source = "def softmax(x):\n    raise NotImplementedError"
    monkeypatch.syspath_prepend(write(tmp_path / "site-packages/a_library.py", source).parent)
    library = importlib.import_module("a_library")
    assert evaluate(SMALL, library.softmax).status == "unsupported"
    assert evaluate(SMALL, lambda x: library.softmax(x)).status == "crashed"


@pytest.mark.parametrize("raised", [NotImplementedError, hwbench.Unavailable, hwbench.KernelFault])
@pytest.mark.parametrize(
    ("part", "phase", "culprit"),
    [("reference", "judge", "reference"), ("values", "inputs", "input maker")],
)
def test_what_an_op_raises_is_never_a_status(monkeypatch, raised, part, phase, culprit):
    def broken(*_, **__):
        raise raised("oops")

    op = registry().op("softmax")
    if part == "values":
        op = replace(op, arguments=lambda case: {"x": hwbench.Input((4, 8), "float16", broken)})
    else:
        op = replace(op, reference=broken)
    monkeypatch.setitem(registry().ops, "softmax", op)
    with pytest.raises(PhaseError, match=f"softmax's {culprit} failed, not the kernel") as found:
        evaluate(SMALL, softmax, Bench(Settings("cpu")))
    assert found.value.phase == phase


@pytest.mark.parametrize(
    ("where", "phase"),
    [("hwbench.verify.trial.judge", "judge"), ("hwbench.timing.trials.Ceilings", "time")],
)
def test_a_fault_of_ours_is_reported_as_ours(monkeypatch, where, phase):
    monkeypatch.setattr(where, declines)
    with pytest.raises(PhaseError, match="hwbench failed, not the kernel") as found:
        evaluate(SMALL, softmax, Bench(Settings("cpu")), timed=True)
    assert found.value.phase == phase


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return softmax(x)


class BrokenBackward(NoBackward):
    @staticmethod
    def backward(ctx, gradient):
        return gradient & gradient


@torch.library.custom_op("phases::softmax", mutates_args=())
def no_formula(x: torch.Tensor) -> torch.Tensor:
    return softmax(x)


def says_requires_grad(x):
    raise RuntimeError("a tensor that requires grad upset me")


@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        (lambda x: NoBackward.apply(x), "unsupported"),
        (lambda x: no_formula(x), "unsupported"),
        (lambda x: softmax(torch.from_numpy(x.numpy())), "unsupported"),
        (lambda x: softmax(x) + 0 * torch.floor_divide(x, 1000), "unsupported"),
        (lambda x: BrokenBackward.apply(x), "crashed"),
        (says_requires_grad, "crashed"),
    ],
)
def test_a_missing_backward_pass_is_told_from_a_broken_one(kernel, status):
    assert evaluate(WITH_GRADIENT, kernel).status == status


def run_with_reference(folder, reference, kernel, *options):
    """Of a plugin's op called mine, which is softmax but for that reference."""
    plugin = """
        import dataclasses, hwbench
        from hwbench_references import softmax
        from its_reference import reference

        @hwbench.hookimpl
        def hwbench_ops():
            return [dataclasses.replace(softmax.OP, name="mine", reference=reference)]
        """
    install(folder / "site", "mine", plugin)
    write(folder / "site" / "its_reference.py", reference)
    write(folder / "k.py", kernel)
    options += ("--backend=cpu", "--test=precision", "--kernel=k.py:f", "--json=out.json")
    return command("run", *options, cwd=folder, PYTHONPATH=path_with(folder / "site"))


def test_a_reference_that_raises_or_kills_the_worker_costs_only_its_case(tmp_path):
    reference = """
        import ctypes

        def reference(x):
            if len(x) == 2:
                raise NotImplementedError("no such dtype")
            if len(x) == 3:
                ctypes.string_at(0)
            return x.softmax(-1)
        """
    cases = [f"--case=mine[rows={rows},cols=8]" for rows in (1, 2, 3, 4)]
    done = run_with_reference(tmp_path, reference, "def f(x):\n    return x.softmax(-1)", *cases)
    assert done.returncode == 2
    assert "mine's reference failed, not the kernel: NotImplementedError" in done.stderr
    report = hwbench.Report.model_validate_json((tmp_path / "out.json").read_text())
    assert [found.status for found in report.results] == ["passed"] * 2
    assert [error.case[:11] for error in report.errors] == ["mine[rows=2", "mine[rows=3"]
    assert "SIGSEGV" in report.errors[1].message
    invoke("report", tmp_path / "out.json", "--junit", tmp_path / "out.xml")
    assert "no such dtype" in (tmp_path / "out.xml").read_text()


@pytest.mark.parametrize("seconds", [0.3, 100], ids=["most of it", "all of it"])
def test_a_timeout_that_the_reference_uses_up_is_not_the_kernels(tmp_path, seconds):
    reference = f"""
        import time

        def reference(x):
            time.sleep({seconds})
            return x.softmax(-1)
        """
    hangs = "import time\ndef f(x):\n    time.sleep(100)"
    done = run_with_reference(
        tmp_path, reference, hangs, "--case=mine[rows=1,cols=8]", "--timeout=1"
    )
    assert done.returncode == 2
    assert "mine's inputs or reference failed, not the kernel" in done.stderr
    assert hwbench.Report.model_validate_json((tmp_path / "out.json").read_text()).results == []


def gaps_of(*statuses, case=SMALL, named=False, named_kernels="", ops=()):
    """Each of `statuses` is a step's, with a letter for each kernel: a passed, B unsupported."""
    outcomes = [
        (
            Step(case_of(case), list(row.lower()), False, None, None, named, set(named_kernels)),
            [
                result(1, kernel=name.lower(), status="passed" if name.islower() else "unsupported")
                for name in row
            ],
        )
        for row in statuses
    ]
    return [gap.partition(":")[0].partition(" on ")[0] for gap in gaps(outcomes, ops)]


def test_what_was_named_must_be_checked():
    assert gaps_of("aB", "AB") == []
    assert gaps_of("aB", "AB", named_kernels="ab") == ["b took no case"]
    assert gaps_of("aB", "AB", named=True) == ["no kernel was checked"]
    assert gaps_of("a", "", named=True) == ["no kernel was checked"]
    assert gaps_of("A", ops=["softmax"]) == ["no case of softmax was checked"]
    both = {"case": WITH_GRADIENT, "named_kernels": "ab"}
    assert gaps_of("ab", "aB", **both) == []
    assert gaps_of("ab", "aB", **both, named=True) == ["b was not checked"]


def test_a_named_kernel_that_took_no_case_is_no_success_beside_one_that_passed(tmp_path):
    write(tmp_path / "k.py", "def f(x):\n    raise NotImplementedError('too narrow')")
    options = ["--backend=cpu", "--test=precision", f"--case={SMALL}", "--markdown=out.md"]
    done = command("run", "--kernel=torch", "--kernel=k.py:f", *options, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, "error: k.py:f took no case: too narrow\n")
    for summary in (done.stdout, (tmp_path / "out.md").read_text()):
        assert "torch: 1 of 1 case checked" in summary
        assert "k.py:f: 0 of 1 case checked" in summary
    assert (tmp_path / "out.md").read_text().startswith("## hwbench: Not all was checked")


def test_check_fails_on_a_named_case_that_was_declined():
    with pytest.raises(AssertionError, match=r"no kernel was checked on .*grad=true"):
        hwbench.check("softmax", lambda x: softmax(x).detach(), case=[SMALL, WITH_GRADIENT])
