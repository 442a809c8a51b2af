"""`hwbench.time`, and the trace of a run. Nothing here asserts a speed."""

import json
import re

import pytest
import torch

import hwbench
from hwbench.report import trace
from hwbench.report.overview import Overview
from hwbench.results.records import TimedLaunch
from support import command


def test_any_function_is_timed_in_one_line():
    timing = hwbench.time(torch.softmax, torch.randn(4, 8), -1, backend="cpu")
    assert re.match(r"[\d,.]+ µs \([\d,.]+ to [\d,.]+; wall clock, cold cache\)", str(timing))
    assert timing.interval_us[0] <= timing.median_us <= timing.interval_us[1]


def test_arguments_that_it_changes_are_the_same_in_every_call_and_afterwards():
    x, fixed, seen = torch.ones(3), torch.full((1,), torch.nan).expand(3), set()

    def double(tensors, _):
        seen.add(tensors["x"].mul_(2).sum().item())

    hwbench.time(double, {"x": x}, fixed, backend="cpu", cache="warm")
    assert (seen, x.tolist()) == ({6}, [1, 1, 1])


def test_functions_take_turns_each_after_its_own_preparation():
    log = []
    sides = {"old": lambda: log.append("old"), "new": lambda: log.append("new")}
    prepare = {"new": lambda: log.append("prepare")}
    assert list(hwbench.time_in_turns(sides, prepare=prepare, backend="cpu")) == ["old", "new"]
    assert log == ["old", "prepare", "new"] * (len(log) // 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hwbench.time(torch.ones(1)), r"write time\(f, x\)"),
        (lambda: hwbench.time(int, cache="hot"), "hot"),
        (lambda: hwbench.time(abs, torch.ones(1, device="meta"), backend="cpu"), "lies on meta"),
        (lambda: hwbench.time(int, backend=hwbench.open_backend("npu", mode="sim")), "no times"),
        (lambda: hwbench.time_in_turns([int]), "by name"),
        (lambda: hwbench.time_in_turns({"a": int}, prepare={"b": int}), "no function: b"),
        (lambda: hwbench.open_backend("cpu", kernel="torhc"), "torch"),
    ],
)
def test_bad_calls_are_told_why(call, message):
    with pytest.raises(hwbench.UsageError, match=message):
        call()


def test_a_named_kernel_takes_a_cases_arguments():
    backend = hwbench.open_backend("cpu", kernel="torch")
    arguments = backend.arguments("rms_norm[rows=3,cols=5,dtype=float32]")
    expected = hwbench.reference("rms_norm", **arguments)
    torch.testing.assert_close(backend.ops.rms_norm(**arguments), expected.float())


def test_a_runs_trace_has_each_call_and_keeps_overlapping_launches_apart(tmp_path):
    options = ["--backend", "cpu", "--case", "softmax[rows=2,cols=8]", "--json", "out.json"]
    assert command("run", *options, "--trace", "trace.json", cwd=tmp_path).returncode == 0
    report = hwbench.Report.model_validate_json((tmp_path / "out.json").read_text())
    timing = report.results[0].timing
    call, *_ = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (call["name"], call["dur"]) == (f"torch on {report.results[0].case}", timing.median_us)

    spans = {"a": (0, 4), "b": (1, 5), "c": (4, 1)}
    timing.launches = [
        TimedLaunch(name=n, start_us=s, duration_us=d) for n, (s, d) in spans.items()
    ]
    events = json.loads(trace.render(Overview({"run": report})))["traceEvents"]
    tracks = {event["name"]: event["tid"] for event in events if event["name"] in spans}
    assert tracks["a"] == tracks["c"] != tracks["b"]

    before = (tmp_path / "out.json").read_text()
    assert command("run", *options[:4], "--trace", "out.json", cwd=tmp_path).returncode == 2
    assert (tmp_path / "out.json").read_text() == before
