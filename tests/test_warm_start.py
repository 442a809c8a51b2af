"""A forked process must look to a test as a new one does."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support import path_with, write

AS_A_WORKER = "'hwbench.worker'; import os, sys; "


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_it_has_its_callers_arguments_folder_variables_and_files(tmp_path, monkeypatch):
    monkeypatch.setenv("COLOUR", "green")
    code = """os.write(int(sys.argv[1]), input().encode())
print("torch" in sys.modules, "hwbench" in sys.modules, os.getcwd(), os.environ["COLOUR"])
sys.exit("no good")"""
    with (tmp_path / "file").open("w") as file:
        given = {"pass_fds": [file.fileno()], "cwd": tmp_path, "input": "typed"}
        done = python(AS_A_WORKER + code, str(file.fileno()), **given)
    assert (done.returncode, done.stderr) == (1, "no good\n")
    assert done.stdout == f"True False {tmp_path} green\n"
    assert (tmp_path / "file").read_text() == "typed"


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSEGV])
def test_it_ends_by_the_same_signal(sent):
    assert python(AS_A_WORKER + f"os.kill(os.getpid(), {sent:d})").returncode == -sent


def test_killing_it_kills_the_fork():
    code = AS_A_WORKER + "import time; print(os.getpid(), flush=True); time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        fork = int(process.stdout.readline())
        process.kill()
    deadline = time.monotonic() + 30
    while psutil.pid_exists(fork):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_what_a_fork_would_get_wrong_starts_anew(tmp_path):
    asking = "import sys; print('torch' in sys.modules)"
    assert python(asking).stdout == "False\n"
    write(tmp_path / "triton.py", "")
    for variables in ({"PYTHONPATH": path_with(tmp_path)}, {"TRITON_INTERPRET": "1"}):
        assert python(AS_A_WORKER + asking, env=os.environ | variables).stdout == "False\n"
