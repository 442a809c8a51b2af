"""A user's own op through the command, suite files and pytest."""

import shlex

import pytest

import hwbench
from hwbench import UsageError
from support import command, install, path_with, results_in, write

OP = """
    import torch
    from constants import SHIFT

    def reference(x):
        return (x + SHIFT).softmax(0)

    def inputs(rows=12, cols=5, dtype=torch.float32):
        return {"x": torch.randn(rows, cols, dtype=dtype, device="cuda")}

    def right(x):
        return x.float().softmax(0).to(x.dtype)

    def wrong(x):
        return torch.cat([x[:8].softmax(0), x[8:].softmax(0)])
"""
SMALL = ["--backend", "cpu", "--test", "precision", "--reference", "op/mine.py:reference"]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "op/mine.py", OP)
    write(tmp_path / "op/constants.py", "import torch\nSHIFT = torch.ones(1).cuda()")


@pytest.mark.slow
def test_a_failure_is_shrunk_captured_replayed_and_run_again(tmp_path):
    wrong = ["--kernel", "op/mine.py:wrong"]
    files = ["--capture", "saved", "--json", "a.json"]
    done = command("run", *SMALL, *wrong, "--case", "reference[cols=7]", *files)
    (result,) = results_in(tmp_path / "a.json")
    assert done.returncode == 1
    assert result["diagnosis"]["smallest_case"] == "reference[rows=9,cols=1,dtype=float32]"
    assert command(*shlex.split(result["diagnosis"]["rerun"])[1:]).returncode == 1
    refused = command("replay", "saved", *wrong)
    assert refused.returncode == 2 and "add --reference op/mine.py:reference" in refused.stderr
    kernels = [*wrong, "--kernel", "op/mine.py:right"]
    replayed = command("replay", "saved", *SMALL, *kernels)
    assert replayed.returncode == 1 and "1 different, 1 " in replayed.stdout


def test_a_run_is_not_resumed_once_the_reference_has_changed(tmp_path):
    options = {"backend": "cpu", "reference": "op/mine.py:reference", "case": "reference"}
    options |= {"test": "precision", "json": "a.json"}
    assert [(r.kernel, r.status) for r in hwbench.run(**options).results] == [("torch", "passed")]
    assert hwbench.run(**options, resume=True).environment.reused == 1
    write(tmp_path / "op/constants.py", "SHIFT = 2")
    with pytest.raises(UsageError, match=r"constants\.py has changed"):
        hwbench.run(**options, resume=True)


def test_a_suite_file_may_hold_several_functions_of_one_name(tmp_path):
    write(tmp_path / "op/other.py", "def reference(x):\n    return x.softmax(1)")
    write(
        tmp_path / "op/suite.yaml",
        """
        kernels: mine.py:right
        cases:
          - {reference: mine.py:reference, rows: [3, 4]}
          - {reference: other.py:reference, inputs: mine.py:inputs}
          - {op: softmax, rows: 2, cols: 3, kernels: torch}
        """,
    )
    report = hwbench.run(backend="cpu", test="precision", suite="op/suite.yaml", jobs=2)
    found = [(result.op, result.status) for result in report.results]
    assert found == [*[("reference", "passed")] * 2, ("other", "failed"), ("softmax", "passed")]
    assert command(*shlex.split(report.results[2].diagnosis.rerun)[1:]).returncode == 1


@pytest.mark.slow
def test_it_is_timed_beside_the_reference_and_bit_for_bit(tmp_path):
    kernels = ["op/mine.py:reference", "torch"]
    options = {"reference": "op/mine.py:reference", "case": "reference[rows=300,cols=300]"}
    first, _ = hwbench.run(backend="cpu", kernel=kernels, bitwise=True, **options).results
    assert first.timing.speedup and first.timing.floor_us
    assert first.timing.gb_per_s == pytest.approx(2 * 4 * 300**2 / first.timing.median_us / 1e3)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def reference(x): raise KeyError('lost')", "its reference raised KeyError: 'lost'"),
        ("def reference(x): return x - x", "shows nothing: all zeros would pass"),
        ("del inputs", "name one with --inputs"),
    ],
)
def test_a_useless_reference_exits_2_with_the_cause(tmp_path, source, message):
    write(tmp_path / "op/mine.py", f"{OP}\n    {source}\n")
    done = command("run", *SMALL, "--suite", "smoke", "--case", "reference")
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.slow
def test_a_plugin_may_offer_such_an_op_with_kernels(tmp_path):
    plugin = """
        import hwbench

        @hwbench.hookimpl
        def hwbench_ops():
            import torch

            inputs = lambda: torch.randn(5)
            return [hwbench.Op.from_function(torch.abs, inputs, name="size")]

        @hwbench.hookimpl
        def hwbench_kernels(backend):
            return [hwbench.Kernel(op="size", name="mine", load=lambda _: lambda a: a.maximum(-a))]
    """
    install(tmp_path / "site", "sizes", plugin)
    site = {"PYTHONPATH": path_with(tmp_path / "site")}
    done = command("run", *SMALL[:4], "--op", "size", "--json", "a.json", **site)
    assert done.returncode == 0, done.stderr
    assert {result["kernel"] for result in results_in(tmp_path / "a.json")} == {"mine", "torch"}


@pytest.mark.slow
def test_conformance_takes_an_op_that_is_made_from_functions(pytester, tmp_path):
    write(
        pytester.path / "test_mine.py",
        """
        import hwbench, torch

        def double(x):
            return x * 2

        def triple(x):
            return x * 3

        def inputs(n=9):
            return torch.randn(n)

        op = hwbench.Op.from_function(double, inputs)
        kernels = ["test_mine.py:double", "test_mine.py:triple"]
        test_all = hwbench.conformance(backend="cpu", op=op, suite="smoke", kernel=kernels)
        """,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(pytester.path)
        pytester.runpytest_subprocess().assert_outcomes(passed=4, failed=2)
