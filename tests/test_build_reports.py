"""What the compilers said, in the terminal and in each report."""

import csv
import json

import pytest

from hwbench.report.terminal.results import show
from hwbench.results.records import Build, Traffic
from made_up import invoke, report, result, saved

NOTE = "not compiler-checked: it is not installed"


def simulated(rows, *figures, **fields):
    builds = [Build(function="f", compiler="acme 1.0", **given) for given in figures]
    moved = Traffic(launches=2, bytes_loaded=123456, bytes_stored=123456, least_bytes=100)
    return result(rows, mode="sim", device="cuda:sim", builds=builds, traffic=moved, **fields)


def unchecked(rows, **fields):
    return simulated(rows, notes=[NOTE], unchecked=["it is not installed"], **fields)


def shown(capsys, *results):
    show(report(list(results)))
    return capsys.readouterr().out.splitlines()


def test_the_table_shows_the_most_that_any_function_needs_within_100_columns(capsys):
    first = {"registers": 256, "shared_bytes": 512, "spills": 0}
    second = {"registers": 40, "shared_bytes": 65536, "spills": 1200}
    lines = shown(
        capsys,
        simulated(1, first, second, kernel="a/long/path/to/mine.py:softmax", error_ratio=0.5),
        result(2, status="unsupported", mode="sim", device="cuda:sim"),
    )
    assert max(map(len, lines)) <= 100
    assert lines[2].split()[-3:] == ["regs", "shared", "spills"]
    assert lines[4].split()[-4:] == ["256", "65.5", "kB", "1200"]
    assert "1 result was compiler-checked by acme 1.0." in lines


def test_where_only_some_were_checked_the_table_says_which(capsys):
    lines = shown(capsys, simulated(1, {}), *(unchecked(n, kernel=f"k{n}") for n in (2, 3)))
    assert [line.endswith("checked") for line in lines if " passed " in line] == [
        True,
        False,
        False,
    ]
    assert [line for line in lines if "not installed" in line] == [f"2 results were {NOTE}"]


@pytest.mark.parametrize(
    ("kind", "times"), [("html", 1), ("markdown", 1), ("csv", 2), ("junit", 2)]
)
def test_each_report_says_what_was_checked_and_what_was_not(tmp_path, kind, times):
    results = [simulated(1, {"registers": 24}), *(unchecked(n) for n in (2, 3))]
    file = saved(tmp_path / "in.json", results)
    assert invoke("report", file, f"--{kind}", tmp_path / "out") == (0, "")
    text = (tmp_path / "out").read_text()
    assert (text.count("compiler-checked: 24 registers"), text.count(NOTE)) == (1, times)
    if kind == "csv":
        assert [row["registers"] for row in csv.DictReader(text.splitlines())] == ["24", "", ""]


def test_a_cause_that_an_old_file_holds_in_its_notes_alone_is_found(tmp_path):
    file = saved(tmp_path / "old.json", [unchecked(1)])
    document = json.loads(file.read_text())
    del document["results"][0]["unchecked"]
    file.write_text(json.dumps(document))
    assert f"1 result was {NOTE}" in invoke("report", file)[1]


def test_two_kernels_are_never_cut_to_one_name(capsys):
    names = [f"checkouts/{side}/kernels/softmax.py:softmax" for side in ("old", "new")]
    lines = shown(capsys, *(simulated(1, kernel=name) for name in names))
    shortened = [line.split()[0] for line in lines if " passed " in line]
    assert shortened == ["…old/kernels/softmax.py:softmax", "…new/kernels/softmax.py:softmax"]
