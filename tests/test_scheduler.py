"""Several devices, several jobs, and resuming. tests/test_ray.py has the real cluster."""

import json
import threading
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest

import hwbench
from hwbench.core.settings import Settings
from hwbench.plan.steps import Step
from hwbench.results.file import journal_path
from hwbench.runner.executor import NodeLost, Pool
from hwbench.runner.journal import Journal, earlier_report
from hwbench.runner.placement import Placement
from hwbench.runner.ray.bundles import source_files
from hwbench.runner.ray.demands import demands_by_pool
from hwbench.runner.record import RunRecord
from hwbench.runner.scheduler import Scheduler
from made_up import report, result, softmax_cases
from support import case_of, command, install, path_with, results_in, write

CARDS = """
    import os
    import hwbench

    class Cards(hwbench.Backend):
        name = "cards"

        def open(self, index):
            if index not in (None, 0, 1):
                raise hwbench.Unavailable(f"there is no device {index}")
            device = hwbench.Device()
            device.name, device.index = "Card", index or 0
            os.environ["CARD"] = str(device.index)
            return device

    @hwbench.hookimpl
    def hwbench_backends():
        return [Cards()]
    """
# Each worker's first call waits for the other's, so the run ends only if they work at once.
MEETS_THE_OTHER = """
    import os, pathlib, time

    def softmax(x):
        card, started = os.environ.get("CARD"), time.monotonic()
        pathlib.Path(f"worker-{os.getpid()}").touch()
        while len(list(pathlib.Path().glob("worker-*"))) < 2:
            time.sleep(0.01)
        with open("calls", "a") as log:
            print(card, started, time.monotonic(), file=log)
        if card == "1" and len(x) == 2 and os.environ.get("ODD_CARD"):
            raise RuntimeError("ECC error")
        return x.softmax(-1)
    """


def run_on_two(tmp_path, *options, **environment):
    install(tmp_path / "site", "cards", CARDS)
    write(tmp_path / "k.py", MEETS_THE_OTHER)
    options += ("--backend", "cards", "--kernel", "k.py:softmax", "--json", "out.json")
    path = path_with(tmp_path / "site")
    done = command(
        "run", *options, *softmax_cases(1, 2, 3), cwd=tmp_path, PYTHONPATH=path, **environment
    )
    return done, results_in(tmp_path / "out.json")


@pytest.mark.slow
def test_all_cases_on_each_device_find_the_odd_card(tmp_path):
    options = ("--device", "all", "--replicate", "--test", "precision")
    done, results = run_on_two(tmp_path, *options, ODD_CARD="1")
    assert [found["device"] for found in results] == ["cards:0", "cards:1"] * 3
    assert [found["status"] for found in results] == [*["passed"] * 3, "crashed", *["passed"] * 2]
    assert "--device 1 " in results[3]["diagnosis"]["rerun"]
    assert (done.returncode, "cards:1: 2 passed, 1 crashed" in done.stdout) == (1, True)
    environment = json.loads((tmp_path / "out.json").read_text())["environment"]
    assert list(environment["devices"]) == ["cards:0", "cards:1"]
    assert environment["command"].endswith("--device all --replicate")


@pytest.mark.slow
def test_devices_share_the_cases_and_each_times_one_at_once(tmp_path):
    done, results = run_on_two(tmp_path, "--device", "1,0", "--cache", "warm")
    assert (done.returncode, len(results)) == (0, 3)
    assert {found["device"] for found in results if found["timing"]} == {"cards:0", "cards:1"}
    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    for card in "01":
        spans = sorted((float(start), float(end)) for own, start, end in calls if own == card)
        assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))


@pytest.mark.slow
def test_jobs_work_at_once_and_keep_the_order(tmp_path):
    done, results = run_on_two(tmp_path, "--jobs", 2, "--test", "precision")
    assert (done.returncode, [found["case"][13] for found in results]) == (0, ["1", "2", "3"])


@pytest.mark.cold_start
@pytest.mark.slow
def test_resume_after_a_kill_loses_and_repeats_nothing(tmp_path, monkeypatch, _warm_python):
    source = """
        import os, signal

        def first(x):
            with open("calls", "a") as log:
                print(len(x), file=log)
            return x.softmax(-1)

        def second(x):
            if len(x) == 2 and os.environ.get("DIE"):
                os.kill(os.getppid(), signal.SIGKILL)
                signal.pause()
            return x.softmax(-1)
        """
    write(tmp_path / "k.py", source)
    kernels = ["--kernel", "k.py:first", "--kernel", "k.py:second", *softmax_cases(1, 2, 3)]
    run = ["run", "--backend", "cpu", "--test", "precision", *kernels, "--json", "out.json"]
    assert command(*run, "--resume", cwd=tmp_path, DIE="1").returncode == -9
    assert len(earlier_report(tmp_path / "out.json").results) == 4
    # Only the run that is killed needs a real parent.
    monkeypatch.setattr("sys.executable", _warm_python)
    done = command(*run, "--resume", "--junit", "out.xml", cwd=tmp_path)
    assert (done.returncode, "4 of these results were reused" in done.stdout) == (0, True)
    found = [(one["case"][13], one["kernel"][5:]) for one in results_in(tmp_path / "out.json")]
    assert found == [(rows, kernel) for rows in "123" for kernel in ("first", "second")]
    calls = Counter((tmp_path / "calls").read_text().split())
    assert calls["1"] == calls["2"] == calls["3"] > 0
    assert 'tests="6"' in (tmp_path / "out.xml").read_text()
    assert not journal_path(tmp_path / "out.json").exists()


@pytest.mark.cold_start
def test_a_job_that_is_ended_worker_first_blames_no_kernel(tmp_path):
    source = """
        import os, signal, subprocess

        def softmax(x):
            if len(x) == 2:
                later = f"while kill -0 {os.getpid()}; do :; done; sleep 0.1; kill {os.getppid()}"
                subprocess.Popen(later, shell=True, start_new_session=True)
                os.kill(os.getpid(), signal.SIGTERM)
            return x.softmax(-1)
        """
    write(tmp_path / "k.py", source)
    run = ["run", "--backend", "cpu", "--test", "precision", "--kernel", "k.py:softmax"]
    done = command(*run, *softmax_cases(1, 2, 3), "--json", "out.json", cwd=tmp_path)
    assert done.returncode == 130
    assert [found["status"] for found in results_in(tmp_path / "out.json")] == ["passed"]


class ScriptedWorker:
    """Passes every step, unless `mishap` raises."""

    def __init__(self, index=0, mishap=lambda step: None):
        self.environment = report([result(1, device=f"cuda:{index}")]).environment
        self.environment.devices = {}
        self.mishap, self.loaded, self.backend, self.index = mishap, {}, "cuda", None

    def open(self):
        return self.environment

    def results(self, step):
        self.mishap(step)
        yield result(step.case["rows"])

    def abandon(self):
        pass

    close = abandon


def record_of(*workers, rows=(1, 2, 3), replicate=False):
    steps = [Step(case_of(f"softmax[rows={count},cols=8]"), ["triton"], False) for count in rows]
    pool = Pool(workers[0].environment, workers, steps)
    return RunRecord(pool.environment.model_copy(deep=True), [pool], replicate)


def worked(record):
    Scheduler(record, Settings(), ScriptedWorker.results, lambda *_: None).run()
    return record.report()


def test_a_dead_device_hands_its_case_to_another():
    died = threading.Event()

    def dies(step):
        died.set()
        raise hwbench.UsageError("it fell off the bus")

    done = worked(record_of(ScriptedWorker(0, lambda step: died.wait()), ScriptedWorker(1, dies)))
    assert [found.device for found in done.results] == ["cuda:0"] * 3
    assert done.environment.notes == ["cuda:1 dropped out: it fell off the bus"]
    alone = record_of(ScriptedWorker(0, dies))
    with pytest.raises(hwbench.UsageError, match="fell off the bus"):
        worked(alone)
    assert alone.report().interrupted


def test_a_case_that_keeps_losing_workers_becomes_a_crash():
    tries = Counter()

    def mishap(step):
        tries[rows := step.case["rows"]] += 1
        if rows == 2 or tries[rows] == 1:
            raise NodeLost("the node died")

    done = worked(record_of(ScriptedWorker(0, mishap)))
    assert [found.status for found in done.results] == ["passed", "crashed", "passed"]
    # So that no known failure covers it.
    assert done.results[1].killed
    assert tries == {1: 2, 2: 3, 3: 2}


def test_no_device_stands_in_for_another_that_was_to_run_every_case():
    def comes_back_elsewhere(step):
        if step.case["rows"] == 2 and worker.environment.device_index == 0:
            worker.environment = ScriptedWorker(1).environment
            raise NodeLost("the node died")

    worker = ScriptedWorker(0, comes_back_elsewhere)
    record = record_of(worker, replicate=True)
    with pytest.raises(hwbench.UsageError, match="cuda:0 was lost, and cuda:1 cannot"):
        worked(record)
    assert [found.device for found in record.report().results] == ["cuda:0"]


def test_a_journal_cut_anywhere_keeps_its_whole_lines(tmp_path):
    record, file = record_of(ScriptedWorker()), tmp_path / "out.json"
    record.journal = Journal(file, record.report())
    results, whole = worked(record).results, journal_path(file).read_bytes()
    record.journal.remove()
    for length in range(whole.index(b"\n") + 1, len(whole) + 1, 13):
        journal_path(file).write_bytes(whole[:length])
        # The first line is the report's, and the second the device's.
        assert earlier_report(file).results == results[: max(0, whole[:length].count(b"\n") - 2)]


@pytest.mark.parametrize(
    ("changes", "rows", "message"),
    [
        ({"fingerprint": "other"}, (1, 2, 3), "from another command"),
        ({"sources": {"k.py": "edited"}}, (1, 2, 3), "k.py has changed"),
        ({"versions": {"torch": "3"}}, (1, 2, 3), "torch was 2.11, and is 3"),
        ({}, (1, 2), r"it holds triton on softmax\[rows=3"),
    ],
)
def test_resume_refuses_results_that_may_no_longer_hold(changes, rows, message):
    earlier, worker = worked(record_of(ScriptedWorker())), ScriptedWorker()
    worker.environment = worker.environment.model_copy(update=changes)
    record = record_of(worker, rows=rows)
    with pytest.raises(hwbench.UsageError, match=message):
        record.take_over(earlier)
        record.add_device(worker.environment.first_device())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "0,x"}, "a list such as 0,2, or all"),
        ({"device": [1, 1]}, "listed twice"),
        ({"jobs": 0}, "from 1 to"),
        ({"jobs": 2}, "several kernels at once on one device"),
        ({"replicate": True}, "add --device all"),
        ({"backend": "npu", "mode": "sim", "device": "all"}, "--jobs N"),
        ({"accelerator_type": "H100"}, "add --ray"),
        ({"ray": "auto", "device": 1}, "Ray chooses"),
        ({"resume": True}, "--json FILE"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(hwbench.UsageError, match=message):
        hwbench.run(**options)


def test_a_kernel_travels_with_what_it_imports_and_no_more(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    needed = {
        "k.py": "import torch, helper\ndef f():\n    from parts.deep import g",
        "helper.py": "import k",
        "parts/__init__.py": "",
        "parts/deep.py": "from . import near",
        "parts/near.py": "",
        "parts/kernel.cu": "",
    }
    for name, source in {**needed, "other.py": "", "notes.txt": ""}.items():
        write(tmp_path / name, source)
    assert (
        source_files("k.py:f") == source_files("k:f") == sorted(tmp_path / name for name in needed)
    )
    assert source_files("torch:softmax") == []


def test_a_mixed_cluster_has_a_pool_for_each_kind_of_device():
    nodes = [
        {"CPU": 4, "node:a": 1, "node:__internal_head__": 1},
        {"CPU": 2, "GPU": 2, "accelerator_type:H100": 1, "node:b": 1},
        {"CPU": 2, "GPU": 1, "accelerator_type:H100": 1, "node:c": 1},
        {"CPU": 2, "GPU": 1, "node:d": 1},
        {"CPU": 2, "NPU": 8, "accelerator_type:Ascend910B": 1, "node:e": 1},
    ]

    def sizes(nodes=nodes, accelerator=None, simulated=False, **options):
        found = demands_by_pool(nodes, replace(Placement(), **options), accelerator, simulated)
        return {pool: len(demands) for pool, demands in found.items()}

    assert sizes() == {"GPU H100": 3, "GPU node:d": 1, "NPU Ascend910B": 8}
    assert sizes(accelerator_types=("H100",)) == {"GPU H100": 3}
    assert (sizes(simulated=True), sizes(simulated=True, jobs=3)) == ({"CPU": 12}, {"CPU": 3})
    assert (sizes(accelerator=False), sizes(nodes[:1])) == ({"CPU": 5}, {"CPU": 1})
    large = [*nodes, {**nodes[2], "accelerator_type:H100-94G": 1}]
    assert sizes(large, accelerator_types=("H100-94G",)) == {"GPU H100-94G": 1}
    assert sizes(large, accelerator_types=("H100",)) == {"GPU H100": 3, "GPU H100-94G": 1}
    with pytest.raises(hwbench.UsageError, match="has a GPU or NPU"):
        sizes(nodes[:1], accelerator=True)
