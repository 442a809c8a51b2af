"""`--ray` on a real cluster of two nodes. `.ci/install` installs Ray."""

import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from made_up import softmax_cases
from ray_cluster import VARIABLES, LocalCluster
from support import command, install, path_with, results_in, write

pytestmark = pytest.mark.slow

# Stand-ins for two vendors' devices, each found only where Ray has granted one.
VENDORS = """
    import os
    import hwbench

    class Vendor(hwbench.Backend):
        def __init__(self, name, variable):
            self.name, self.variable = name, variable

        def open(self, index):
            if not os.environ.get(self.variable, "").isdecimal():
                raise hwbench.Unavailable("none here")
            device = hwbench.Device()
            device.name = f"{self.name} card"
            return device

    @hwbench.hookimpl
    def hwbench_backends():
        return [Vendor("green", "CUDA_VISIBLE_DEVICES"), Vendor("red", "ASCEND_RT_VISIBLE_DEVICES")]
    """
KERNEL = """
    import ctypes, os, pathlib, time
    import my_softmax

    def softmax(x, y):
        node, log = os.environ["NODE_NAME"], pathlib.Path({log!r})
        with log.open("a") as file:
            print(node, len(x), my_softmax.__file__, file=file)
        # The second node stays on its first case until it is killed, and the head lets it start.
        while node == "second" or "second" not in log.read_text():
            time.sleep(0.1)
        if len(x) == 4:
            ctypes.string_at(0)
        (my_softmax.leaky_softmax if len(x) == 5 else my_softmax.softmax)(x, y)
    """


@contextmanager
def two_nodes(python):
    # Not tmp_path: Ray's sockets lie in this folder, and their paths must be short.
    with TemporaryDirectory() as name:
        folder = Path(name)
        install(folder / "site", "vendors", VENDORS)
        variables = {"PYTHONPATH": path_with(folder / "site"), "TMPDIR": name}
        # So that an actor's worker process is a fork, as in the other tests.
        write(folder / "site/warm_actor.py", f"import sys; sys.executable = {python!r}")
        variables["RAY_preload_python_modules"] = "warm_actor"
        with closing(LocalCluster(folder, **variables)) as cluster:
            cluster.add_node("head", gpus=2, **{"accelerator_type:G1": 1})
            cluster.add_node("second", **{"NPU": 1, "accelerator_type:R1": 1})
            yield cluster


@pytest.fixture(scope="module")
def cluster(_warm_python):
    with two_nodes(_warm_python) as made:
        yield made


def run_on(cluster, folder, *options):
    options = ("--ray", cluster.address, "--json", "out.json", *options)
    return command("run", *options, cwd=folder, **cluster.variables)


def test_the_cluster_keeps_to_this_machine(cluster):
    processes = [process for name in cluster.nodes for process in cluster.processes(name)]
    sockets = [found for process in processes for found in process.net_connections()]
    listening = {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN}
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in processes)


@pytest.mark.parametrize(
    ("options", "devices"),
    [
        (["--replicate"], ["green:0", "green:1", "red:0"]),
        ([], ["green", "red:0"]),
        (["--backend", "red"], ["red:0"]),
        (["--accelerator-type", "G1"], ["green"]),
    ],
)
def test_one_command_covers_a_mixed_fleet(cluster, tmp_path, options, devices):
    write(tmp_path / "pack" / "mine.py", "def softmax(x):\n    return x.softmax(-1)")
    what = ["--kernel", "pack.mine:softmax", "--test", "precision", *softmax_cases(1, 2)]
    done = run_on(cluster, tmp_path, *what, *options)
    assert done.returncode == 0, done.stderr
    for found, device in zip(results_in(tmp_path / "out.json"), devices * 2, strict=True):
        assert found["device"].startswith(f"{socket.gethostname()}/{device}")
    assert ("left out GPU G1" in done.stdout) == ("red" in options)
    assert not list(cluster.folder.glob("hwbench-*/**/*.py"))


def test_a_reference_and_a_problem_travel_with_what_they_read(cluster, tmp_path):
    write(tmp_path / "op" / "shapes.py", "import torch\ninputs = lambda n=5: torch.randn(n)")
    write(tmp_path / "op" / "mine.py", "from shapes import *\ndouble = lambda x: x * 2")
    definition = {
        "name": "twice",
        "axes": {"n": {"type": "var"}},
        "inputs": {"x": {"shape": ["n"], "dtype": "float32"}},
        "outputs": {"y": {"shape": ["n"], "dtype": "float32"}},
        "reference": "def run(x): return x + x",
    }
    solution = {
        "definition": "twice",
        "spec": {"language": "python", "entry_point": "k.py::run"},
        "sources": [{"path": "k.py", "content": "def run(x, y): y[:] = x * 2"}],
    }
    workload = {"uuid": "a", "axes": {"n": 7}, "inputs": {}}
    for name, fields in {"d.json": definition, "s.json": solution, "d.jsonl": workload}.items():
        write(tmp_path / "set" / name, json.dumps(fields))
    for what, case in (
        (["--reference", tmp_path / "op/mine.py:double", "--case", "double"], "double[n=5,"),
        (["--problem", "set/d.json", "--kernel", "set/s.json"], "twice[n=7,"),
    ):
        done = run_on(cluster, tmp_path, *what, "--backend", "red", "--test", "precision")
        assert done.returncode == 0, done.stderr
        assert results_in(tmp_path / "out.json")[0]["case"].startswith(case)


def test_a_killed_worker_is_tried_again_and_no_failure_is_forgotten(cluster, tmp_path):
    source = f"""
        import os, pathlib, signal

        KILLED = pathlib.Path({str(tmp_path / "killed")!r})

        def wrong_at_first(x):
            return x.softmax(-1) * KILLED.exists()

        def killed_once(x):
            if not KILLED.exists():
                KILLED.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return x.softmax(-1)
        """
    write(tmp_path / "k.py", source)
    kernels = ["--kernel", "k.py:wrong_at_first", "--kernel", "k.py:killed_once"]
    run_on(cluster, tmp_path, *kernels, "--backend", "red", "--test=precision", *softmax_cases(1))
    wrong, killed = results_in(tmp_path / "out.json")
    assert (wrong["status"], killed["status"]) == ("failed", "passed")
    assert "killed by SIGKILL" in killed["notes"][-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--accelerator-type", "H100"], "unknown accelerator type in this Ray cluster 'H100'"),
        (["--backend", "rocm"], "the Ray cluster cannot run this: GPU G1: no rocm device"),
        (["--backend", "cpu", "--kernel", "missing.py:f"], "unknown kernel file"),
        (["--ray", "local"], "--ray takes HOST:PORT"),
    ],
)
def test_what_cannot_be_met_is_an_error(cluster, tmp_path, options, message):
    done = run_on(cluster, tmp_path, *options)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, message in line) == (2, True), line


def test_an_address_where_nothing_listens():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = command("run", "--ray", f"127.0.0.1:{unused.getsockname()[1]}", **VARIABLES)
    assert (done.returncode, "no Ray cluster answers" in done.stderr) == (2, True)


def run_and_kill_the_second_node(folder, *options):
    log, example = write(folder / "log", ""), Path(__file__).parent.parent / "examples"
    write(folder / "k.py", KERNEL.format(log=str(log)))
    write(folder / "my_softmax.py", (example / "my_softmax.py").read_text())
    cases = [word for rows in range(1, 7) for word in ("--case", f"softmax[rows={rows},cols=7]")]
    options += ("--backend", "npu", "--mode", "sim", "--kernel", "k.py:softmax", *cases)
    with ThreadPoolExecutor() as threads, two_nodes(sys.executable) as cluster:
        running = threads.submit(run_on, cluster, folder, *options)
        while "second" not in log.read_text():
            assert not running.done(), running.result().stderr
            time.sleep(0.1)
        cluster.kill_node("second")
        return running.result(), [line.split() for line in log.read_text().splitlines()]


def test_a_lost_node_is_retried_and_a_crash_is_a_result(tmp_path):
    done, calls = run_and_kill_the_second_node(tmp_path)
    assert done.returncode == 1, done.stderr
    results = results_in(tmp_path / "out.json")
    assert [found["status"] for found in results] == [
        *["passed"] * 3,
        "crashed",
        "failed",
        "passed",
    ]
    assert "SIGSEGV" in results[3]["reason"]
    assert {found["kernel"] for found in results} == {"k.py:softmax"}
    assert "--kernel k.py:softmax" in results[4]["diagnosis"]["rerun"]

    (lost,) = {rows for node, rows, _ in calls if node == "second"}
    assert ["head", lost] in [call[:2] for call in calls]
    notes = json.loads((tmp_path / "out.json").read_text())["environment"]["notes"]
    assert f"was lost during softmax[rows={lost}," in notes[0]
    assert not any(file.startswith(str(tmp_path)) for *_, file in calls)


def test_losing_the_only_fitting_node_is_an_error(tmp_path):
    done, _ = run_and_kill_the_second_node(tmp_path, "--accelerator-type", "R1")
    assert done.returncode == 2
    assert "unfinished: no node of the Ray cluster has CPU and accelerator_type:R1" in done.stderr
