"""hwbench inside someone else's pytest run."""

import pytest


@pytest.fixture(autouse=True)
def _no_npu(monkeypatch):
    monkeypatch.setenv("TILE_FWK_DEVICE_ID", "99")


@pytest.mark.cold_start
def test_an_unrelated_project_is_left_alone(pytester):
    pytester.makeini("[pytest]\nmarkers = npu: ours, not hwbench's")
    pytester.makepyfile(
        """
        import sys, pytest

        @pytest.mark.npu
        def test_nothing_heavy_was_imported():
            assert not {"torch", "pydantic", "triton", "rich"} & sys.modules.keys()
        """
    )
    pytester.runpytest_subprocess("-p", "no:hypothesispytest").assert_outcomes(passed=1)


@pytest.mark.slow
@pytest.mark.cold_start
@pytest.mark.sim
def test_markers_and_the_fixture_under_xdist(pytester):
    pytester.makepyfile(
        """
        import hwbench, pytest

        @pytest.mark.npu
        def test_absent(): assert False

        @pytest.mark.cpu
        @pytest.mark.npu
        def test_real(backend):
            assert (backend.name, backend.mode) == ("cpu", "device")
            hwbench.check("softmax", lambda x: x.softmax(-1), backend=backend, case="softmax")

        @pytest.mark.npu
        @pytest.mark.sim
        def test_simulated(backend):
            assert (backend.name, backend.mode) == ("npu", "sim")
            assert hwbench.open_backend().mode == "sim"
        """
    )
    outcome = pytester.runpytest_subprocess("--strict-markers", "-rs", "-n2", "--hw-require=cpu")
    outcome.assert_outcomes(passed=2, skipped=1)
    outcome.stdout.fnmatch_lines(["*no npu device*"])


@pytest.mark.sim
def test_the_options_choose_for_unmarked_tests(pytester):
    pytester.makepyfile(
        """
        import pytest, torch

        def test_unmarked(backend):
            assert (backend.name, backend.mode) == ("rocm", "sim")
            backend.ops.softmax(x=torch.zeros(1, 4))

        @pytest.mark.cpu
        def test_another_backend(): assert False
        """
    )
    options = ["--hw-backend=rocm", "--hw-mode=sim", "--hw-target=GFX950", "--junitxml=j.xml", "-v"]
    outcome = pytester.runpytest_subprocess(*options)
    outcome.assert_outcomes(passed=1, skipped=1)
    outcome.stdout.fnmatch_lines(
        ["*PASSED (not compiled)*", "1 of the passes*COMPILER_CHECKS is 0"]
    )
    junit = (pytester.path / "j.xml").read_text()
    assert '"device" value="gfx950"' in junit and '"compiler_checked" value="false"' in junit


def test_declared_arithmetic_is_in_the_summary_and_the_junit_file(pytester):
    pytester.makepyfile(
        """
        import hwbench

        def test_it(monkeypatch):
            monkeypatch.setattr(hwbench.Device, "arithmetic", hwbench.Arithmetic(exp_ulps=64))
            hwbench.check("softmax", lambda x: x.softmax(-1), backend="cpu", case="softmax[cols=8]")
        """
    )
    outcome = pytester.runpytest_subprocess("--junitxml=j.xml")
    outcome.stdout.fnmatch_lines(["the bounds allow for the arithmetic declared for *64 ulp"])
    assert 'name="arithmetic"' in (pytester.path / "j.xml").read_text()


def test_a_target_that_no_backend_has_is_an_error(pytester):
    outcome = pytester.runpytest_inprocess("--hw-target=gfx924")
    outcome.stderr.fnmatch_lines(["*unknown target 'gfx924'. Did you mean gfx942*"])


@pytest.mark.parametrize(("name", "message"), [("npu", "*no npu device*"), ("cdua", "*mean cuda*")])
def test_a_required_device_that_is_absent_is_an_error(pytester, name, message):
    pytester.makepyfile("def test_green(): pass")
    outcome = pytester.runpytest_subprocess(f"--hw-require={name}", "-n2")
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    outcome.stderr.fnmatch_lines([message])


def test_conformance_gives_separate_tests_with_diagnoses(pytester):
    pytester.makepyfile(
        mine="""
        def softmax(x):
            if x.shape[1] == 1000:
                raise NotImplementedError("not this width")
            return x.softmax(-1) * (2 if x.shape[1] == 257 else 1)

        def lazy_softmax(x):
            raise NotImplementedError("never")
        """,
        test_mine="""
        import hwbench

        test_all = hwbench.conformance(backend="cpu", kernel="mine.py:softmax", suite="smoke")
        test_lazy = hwbench.conformance(backend="cpu", kernel="mine.py:lazy_softmax", suite="smoke")
        test_npu = hwbench.conformance(backend="npu", op="softmax", kernel="torch", suite="smoke")
        """,
    )
    outcome = pytester.runpytest_subprocess()
    outcome.assert_outcomes(passed=2, failed=2, skipped=8)
    outcome.stdout.fnmatch_lines(["nothing was checked: never"])
    assert (
        "test_all[mine.py:softmax-softmax[rows=5,cols=257,dtype=float32]]" in outcome.stdout.str()
    )
    outcome.stdout.fnmatch_lines(["*smallest failing case*", "*rerun: hwbench run*"])
