"""The command, run as a user runs it."""

import json
import shlex
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from edge_parts import uses_fp8
from made_up import softmax_cases as cases
from support import command, install, path_with, results_in, write

MISBEHAVING = """
    import ctypes, os, pathlib

    def softmax(x):
        rows = len(x)
        with open("pids", "a") as log:
            print(rows, os.getpid(), file=log)
        if rows == 2:
            ctypes.string_at(0)
        if rows == 4:
            # As a hung extension does, this keeps every other thread from running.
            ctypes.PyDLL(None).pause()
        if rows == 6:
            raise ValueError("[red]bad[/red] \\x1b[2J")
        return x.softmax(-1)
    """


@pytest.mark.sim
def test_the_simulated_run_of_the_readme(tmp_path):
    done = command("run", "--backend", "npu", "--mode", "sim", "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stdout + done.stderr
    saved = json.loads((tmp_path / "out.json").read_text())
    # An id is there to be pasted, so it is never wrapped.
    ids = {result["case"] for result in saved["results"]}
    assert max(len(line) for line in done.stdout.splitlines() if line not in ids) <= 100
    assert (saved["schema"], saved["environment"]["device"]) == (1, "Ascend910B3")
    assert {result["op"] for result in saved["results"]} >= {
        "sum_lstm",
        "rms_norm",
        "softmax",
        "matmul",
    }
    for result in saved["results"]:
        expected = {"kernel": "triton", "backend": "npu", "mode": "sim", "status": "passed"}
        expected |= {"reason": "", "timing": None}
        if uses_fp8(result["case"]):
            expected |= {
                "status": "unsupported",
                "reason": "Ascend910B3 does not have float8_e4m3fn",
            }
        assert result.items() >= expected.items()


def test_a_crash_or_a_hang_costs_one_result(tmp_path):
    write(tmp_path / "k.py", MISBEHAVING)
    options = ["--backend", "cpu", "--test", "precision", "--timeout", 10, "--json", "out.json"]
    done = command("run", "--kernel", "k.py:softmax", *cases(*range(1, 8)), *options, cwd=tmp_path)
    results = results_in(tmp_path / "out.json")
    statuses = ["passed", "crashed", "passed", "timeout", "passed", "crashed", "passed"]
    assert (done.returncode, [result["status"] for result in results]) == (1, statuses)
    assert "SIGSEGV" in results[1]["reason"]
    pids = dict(line.split() for line in (tmp_path / "pids").read_text().splitlines())
    assert pids["1"] == pids["2"] != pids["3"] == pids["4"] != pids["5"] == pids["7"]
    assert "[red]bad[/red] \\x1b[2J" in done.stdout
    assert "\x1b" not in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.cold_start
def test_an_interrupted_run_leaves_no_worker(tmp_path, sent):
    write(tmp_path / "k.py", MISBEHAVING)
    out, pids = write(tmp_path / "out.json", ""), write(tmp_path / "pids", "")
    options = ["--backend", "cpu", "--test", "precision", "--kernel", "k.py:softmax", "--json", out]
    run = [sys.executable, "-m", "hwbench", "run", *options, *cases(1, 4, 5)]
    # A shell's background job, which pytest may be, ignores SIGINT and passes that on.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(run, cwd=tmp_path, stdout=subprocess.DEVNULL, preexec_fn=heed) as process:
        while "\n4 " not in pids.read_text():
            assert process.poll() is None
            time.sleep(0.1)
        worker = psutil.Process(int(pids.read_text().split()[1]))
        process.send_signal(sent)
    for _ in range(100):
        if not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE:
            break
        time.sleep(0.1)
    else:
        worker.kill()
        pytest.fail("the worker outlived its parent")
    if sent == signal.SIGINT:
        assert process.returncode == 130
        assert [result["status"] for result in results_in(out)] == ["passed"]
    else:
        assert out.read_text() == ""


def test_a_failure_explains_itself_and_its_command_repeats_it(tmp_path):
    write(tmp_path / "my kernel.py", "def f(x, y):\n    y[:, :5] = x.softmax(-1)[:, :5]")
    options = ["--backend", "cpu", "--seed", 7, "--json", "first.json"]
    done = command("run", "--kernel", "my kernel.py:f", *cases(3), *options, cwd=tmp_path)
    (first,) = results_in(tmp_path / "first.json")
    assert (done.returncode, first["timing"], first["kernel"]) == (1, None, "my kernel.py:f")
    assert "where: columns from 5 on; never written" in done.stdout
    assert "smallest failing case: softmax[rows=1,cols=6,dtype=float16]" in done.stdout
    rerun = shlex.split(done.stdout.partition("rerun: hwbench ")[2].splitlines()[0])
    command(*rerun, "--json", "second.json", cwd=tmp_path)
    assert results_in(tmp_path / "second.json") == [first]


def test_bitwise_times_both_kernels_in_a_table_that_fits(tmp_path):
    write(
        tmp_path / "a_long_name_for_a_file.py",
        """
        def softmax(x):
            if len(x) == 2:
                raise NotImplementedError
            return x.softmax(-1)
        """,
    )
    kernels = ["--kernel", "torch", "--kernel", "a_long_name_for_a_file.py:softmax", "--bitwise"]
    options = ["--backend", "cpu", "--cache", "warm", "--json", "out.json"]
    done = command("run", *kernels, *cases(1, 2), *options, cwd=tmp_path)
    results = results_in(tmp_path / "out.json")
    assert [result["status"] for result in results] == [
        "passed",
        "passed",
        "skipped",
        "unsupported",
    ]
    assert [result["timing"]["cache"] for result in results[:2]] == ["warm", "warm"]
    assert max(map(len, done.stdout.splitlines())) <= 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", "cdua"], "Did you mean cuda?"),
        (["--backend", "npu", "--device", "99"], "--mode sim"),
        (["--backend", "cpu", "--kernel", "missing.py:f"], "unknown kernel file"),
        (["--backend", "cpu", "--case", "softmax[rows=999999999999]"], "nothing was checked"),
    ],
)
def test_bad_input_gets_one_line(arguments, message):
    done = command("run", *arguments)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert message in line


def test_help_does_not_import_torch():
    done = command("run", "--help", PYTHONPROFILEIMPORTTIME="1")
    assert "--backend" in done.stdout
    assert "torch" not in done.stderr


@pytest.mark.slow
def test_broken_packages_are_named_and_the_rest_run(tmp_path):
    missing_library = "raise ImportError('libhccl.so: cannot open shared object file')"
    install(tmp_path, "torch_npu", missing_library, "torch.backends", "torch_npu:_autoload")
    install(tmp_path, "bad_plugin", "raise RuntimeError('oops')")
    install(
        tmp_path,
        "listener",
        """
        import hwbench

        @hwbench.hookimpl
        def hwbench_result(result):
            print("heard", result.status)
        """,
    )
    path = {"PYTHONPATH": path_with(tmp_path)}
    doctor = " ".join(command("doctor", **path).stdout.split())
    assert "npu device no" in doctor and "broken ImportError: libhccl.so" in doctor
    assert "plugin bad_plugin broken RuntimeError: oops" in doctor
    done = command("run", "--test", "precision", *cases(1), "--kernel", "torch", **path)
    assert done.returncode == 0
    assert "heard passed" in done.stdout


def test_listed_cases_can_be_pasted():
    listed = command("list", "cases", "--op", "rms_norm", "--suite", "smoke").stdout.splitlines()
    assert listed[0] == "rms_norm[rows=32,cols=4096,dtype=float16]"
