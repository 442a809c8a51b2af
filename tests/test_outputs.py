"""A run's files: none is lost, none is someone else's, and none looks newer than it is."""

import json
from contextlib import closing
from xml.etree import ElementTree

import pytest
import torch

import hwbench
from environments import ROOT
from hwbench.core.files import claimed
from hwbench.core.settings import Settings
from hwbench.plan.selection import Selection
from hwbench.plan.steps import Step
from hwbench.report.outputs import Outputs
from hwbench.results.file import journal_path, read_report
from hwbench.runner.executor import Pool
from hwbench.runner.outputs import RunOutputs
from hwbench.runner.record import RunRecord
from hwbench.worker.process import WorkerProcess
from made_up import invoke, report, result, saved
from support import case_of, write

KINDS = ("json", "html", "markdown", "csv", "junit")


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_with(finished, resume=False, **paths):
    """A run of two cases with no worker, stopped by Ctrl-C after this many."""
    steps = [Step(case_of(f"softmax[rows={rows},cols=8]"), ["triton"], False) for rows in (1, 2)]
    environment = report([result(1)]).environment
    outputs = RunOutputs(Outputs.given(**paths), resume, None)
    with outputs.claimed(), closing(WorkerProcess(Settings())) as idle:
        record = RunRecord(environment, [Pool(environment, [idle], steps)], replicate=False)
        outputs.begin(record, Selection())
        for index in range(finished):
            record.add(0, index, result(index + 1))
        outputs.finish(record)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_not_ours_is_not_overwritten(tmp_path, kind):
    theirs = write(tmp_path / "good.py", "def f(x): ...")
    with pytest.raises(hwbench.UsageError, match=r"would overwrite good\.py, which is not hwbench"):
        run_with(2, **{kind: "good.py"})
    assert [path.read_text() for path in tmp_path.iterdir()] == [theirs.read_text()]


def test_our_own_files_are_replaced_unless_read_only(tmp_path):
    paths = {kind: f"out.{kind}" for kind in KINDS}
    run_with(2, **paths)
    run_with(2, **paths)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(paths.values())
    (tmp_path / "out.json").chmod(0o444)
    with pytest.raises(hwbench.UsageError, match="read-only"):
        run_with(2, **paths)


def test_a_second_run_on_one_file_is_refused(tmp_path):
    file = saved(tmp_path / "out.json", [result(1)])
    before = file.read_bytes()
    with claimed(file), pytest.raises(hwbench.UsageError, match="another run is writing"):
        run_with(2, json="./out.json")
    assert file.read_bytes() == before
    run_with(2, json="out.json")


def test_an_interrupted_run_spares_a_finished_one_and_can_be_resumed(tmp_path):
    paths, file = {"json": "out.json", "junit": "out.xml"}, tmp_path / "out.json"
    run_with(2, **paths)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    run_with(1, **paths)
    assert file.read_bytes() == before["out.json"]
    assert (tmp_path / "out.xml.old").read_bytes() == before["out.xml"]
    assert "is unfinished" in (tmp_path / "out.xml").read_text()
    with pytest.raises(hwbench.UsageError, match="--resume"):
        invoke("report", file)
    run_with(2, resume=True, **paths)
    assert (read_report(file).environment.reused, journal_path(file).exists()) == (1, False)


def test_a_run_that_stops_leaves_no_old_pass_looking_current(tmp_path):
    run_with(2, json="out.json", junit="out.xml")
    before = (tmp_path / "out.json").read_bytes()
    write(tmp_path / "k.py", "def f(:")
    with pytest.raises(hwbench.UsageError, match="SyntaxError"):
        hwbench.run(backend="cpu", kernel="k.py:f", json="out.json", junit="out.xml")
    assert not (tmp_path / "out.json").exists()
    assert (tmp_path / "out.json.old").read_bytes() == before
    root = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert (root.get("tests"), root.get("errors")) == ("1", "1")


def test_resume_refuses_an_edit_to_a_file_that_was_loaded_during_a_call(tmp_path):
    source = """
        import sys

        def f(x):
            sys.path.append("common")
            from util import FACTOR
            return x.softmax(-1) * FACTOR
        """
    write(tmp_path / "kernels" / "k.py", source)
    write(tmp_path / "common" / "util.py", "FACTOR = 1")
    options = {"backend": "cpu", "kernel": "kernels/k.py:f", "case": "softmax[cols=8]"}
    options |= {"test": "precision", "json": "out.json", "resume": True}
    assert hwbench.run(**options).exit_status == 0
    sources = json.loads((tmp_path / "out.json").read_text())["environment"]["sources"]
    assert list(sources) == ["common/util.py", "kernels/k.py"]
    write(tmp_path / "common" / "util.py", "FACTOR = 2")
    with pytest.raises(hwbench.UsageError, match=r"common/util\.py has changed"):
        hwbench.run(**options)
    assert (tmp_path / "out.json").exists()


def test_a_refused_option_leaves_no_old_pass_looking_current(tmp_path):
    results = tmp_path / "results.json"
    results.write_bytes((ROOT / "tests/data/release-0.1.0/results.json").read_bytes())
    with pytest.raises(hwbench.UsageError, match="nope"):
        hwbench.run(backend="nope", json=results)
    assert [path.name for path in tmp_path.iterdir()] == ["results.json.old"]


def test_recording_replaces_only_a_recorded_suite(tmp_path):
    for _ in range(2):
        with hwbench.record(tmp_path / "suite.yaml"):
            torch.ones(2, 3).softmax(-1)
    notes = write(tmp_path / "notes.txt", "mine")
    with pytest.raises(hwbench.UsageError, match="not a recorded suite"), hwbench.record(notes):
        torch.ones(2, 3).softmax(-1)
    assert notes.read_text() == "mine"
