"""hwbench and the example plugins, installed with pip and run away from the checkout."""

from functools import partial

import pytest

from edge_parts import uses_fp8
from environments import ROOT, Environment, copy_of, declared
from hwbench.plugins.registry import registry
from support import results_in

pytestmark = pytest.mark.slow

MAIN_JOB = "hwbench run --backend npu --mode sim --json out.json"


def test_the_wheel_runs_the_main_job(user, tmp_path):
    user(MAIN_JOB, first_on_path=None)
    results = results_in(tmp_path / "out.json")
    outcomes = {(r["kernel"], r["status"], uses_fp8(r["case"])) for r in results}
    assert outcomes == {("triton", "passed", False), ("triton", "unsupported", True)}
    assert {result["op"] for result in results} == set(registry().ops)
    assert "site-packages" in user("python -c 'import hwbench; print(hwbench.__file__)'")
    assert "No module named" in user("python -c 'import hypothesis'", status=1)


def test_a_git_url_with_no_extras_says_what_to_install(tmp_path):
    environment = Environment.create(tmp_path / "env")
    environment.borrow(*declared(), without=["triton"])
    shell = environment.shell
    source = copy_of(ROOT, tmp_path / "source")
    commit = "git -c user.name=test -c user.email=test@example.invalid commit -qm test"
    shell(f"git init -q && git add -A && {commit}", source)
    url = f"git+file://localhost{source}"
    (elsewhere := tmp_path / "elsewhere").mkdir()
    # torch's CUDA builds bring Triton along.
    shell(f"pip install {url} && pip uninstall -y triton", elsewhere)

    shell("hwbench run --backend cpu --test precision --json cpu.json", elsewhere)
    results = results_in(elsewhere / "cpu.json")
    assert {(r["op"], r["status"]) for r in results} == {(op, "passed") for op in registry().ops}
    with environment.forking() as commands:
        refused = partial(shell, cwd=elsewhere, status=2, first_on_path=commands)
        assert "install hwbench-kernels[sim]" in refused(MAIN_JOB)
        for backend in ("rocm", "npu"):
            assert "install" in refused(f"hwbench run --backend {backend}")

    environment.borrow(*declared("sim"))
    shell(f"pip install 'hwbench-kernels[sim] @ {url}' && {MAIN_JOB} --op softmax", elsewhere)
    assert {result["status"] for result in results_in(elsewhere / "out.json")} == {"passed"}


def test_the_opencl_example_uses_all_that_a_vendor_has(user, tmp_path):
    user("pip install ./examples/opencl")
    user("hwbench run --backend opencl --json out.json", first_on_path=None)
    results = results_in(tmp_path / "out.json")
    assert {result["op"] for result in results} == {"rms_norm", "softmax", "matmul"}
    assert {(r["status"], r["timing"]["timer"]) for r in results} == {("passed", "OpenCL events")}
    assert all(r["timing"]["floor_us"] and not r["timing"]["roof"]["stated"] for r in results)

    # The second softmax is there for its known failures, so a few of its cases will do.
    chosen = "-k 'not unshifted or spread or takes' --hw-target minimal --junitxml tests.xml"
    assert " 3 xfailed" in user(f"cd examples/opencl && pytest -q {chosen}").splitlines()[-1]
    tests = (tmp_path / "examples/opencl/tests.xml").read_text()
    assert "exp errs by up to 3 ulp" in tests and "with_backward" not in tests


def test_the_layer_norm_example_passes_its_own_tests(user):
    user("pip install ./examples/layer_norm")
    passed = user("cd examples/layer_norm && pytest -q -rp")
    assert "::test_on_cpu[torch-layer_norm[" in passed
    assert "::test_simulated[triton-layer_norm[" in passed
