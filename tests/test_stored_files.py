"""What a release wrote opens whole in every later one."""

import json

from environments import ROOT
from hwbench.plan.suite_file import read_suite
from hwbench.results.file import read_report
from replaying import replayed
from support import softmax

RELEASED = ROOT / "tests/data/release-0.1.0"


def leaves(data, path=()):
    if not (data and isinstance(data, dict | list)):
        return {path: data}
    items = data.items() if isinstance(data, dict) else enumerate(data)
    return {at: leaf for key, item in items for at, leaf in leaves(item, (*path, key)).items()}


def test_results_keep_every_field():
    stored = leaves(json.loads((RELEASED / "results.json").read_text()))
    report = read_report(RELEASED / "results.json")
    opened = leaves(json.loads(report.model_dump_json()))
    assert {path: opened[path] for path in stored} == stored
    assert [result.status for result in report.results] == ["unsupported", "passed", "failed"]


def test_a_recorded_suite_has_its_cases():
    assert [planned.case.id for planned in read_suite(RELEASED / "suite.yaml")] == [
        "matmul[m=4,n=6,k=8,dtype=float32,grad=true]",
        "softmax[rows=4,cols=6,dtype=float32,grad=true]",
    ]


def test_a_capture_replays():
    assert replayed(RELEASED / "capture", softmax).exit_status == 0
    assert replayed(RELEASED / "capture", lambda x: softmax(x) * 1.5).verdict == "DIFFERENT"
