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
    *rows, summary = (line for line in lines if " passed " in line)
    assert ["passed (not compiled)" in row for row in rows] == [False, True, True]
    assert summary == "3 passed (2 not compiled)"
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


@pytest.mark.parametrize("kind", ["html", "markdown", "junit"])
def test_a_pass_with_no_build_is_marked_even_if_no_cause_is_given(tmp_path, kind):
    for results, marked in (([simulated(1, {})], False), ([simulated(1)], True)):
        invoke("report", saved(tmp_path / "in.json", results), f"--{kind}", tmp_path / "out")
        assert ("(not compiled" in (tmp_path / "out").read_text()) == marked


def test_the_json_and_the_csv_say_whether_the_compiler_saw_it(tmp_path):
    file = saved(tmp_path / "in.json", [simulated(1, {}), unchecked(2), simulated(3), result(4)])
    stored = [found["compiler_checked"] for found in json.loads(file.read_text())["results"]]
    assert stored == [True, False, False, None]
    invoke("report", file, "--csv", tmp_path / "out")
    rows = csv.DictReader((tmp_path / "out").read_text().splitlines())
    assert [row["compiler_checked"] for row in rows] == ["True", "False", "False", ""]


@pytest.mark.parametrize("kind", ["html", "markdown", "csv", "junit"])
def test_each_launch_has_its_own_figures(tmp_path, kind):
    small = {"configuration": "BLOCK=64", "registers": 24, "shared_bytes": 0, "spills": 0}
    results = [simulated(1, small, {"registers": 255, "spills": 12})]
    invoke("report", saved(tmp_path / "in.json", results), f"--{kind}", tmp_path / "out")
    text = (tmp_path / "out").read_text()
    assert "24 registers, 0 shared bytes, 0 spills in f (BLOCK=64)" in text
    assert "255 registers, 12 spills in f" in text


def test_what_simulation_knows_of_speed_is_in_every_report(tmp_path):
    counted = simulated(1, {})
    counts = {"accesses": 1000, "uncoalesced_accesses": 1, "lanes": 64, "idle_lanes": 16}
    counted.traffic = Traffic(
        launches=1, bytes_loaded=200, bytes_stored=100, least_bytes=200, **counts
    )
    file = saved(tmp_path / "in.json", [counted, simulated(2, {})])
    rows = [line.split() for line in invoke("report", file)[1].splitlines() if "×" in line]
    assert (rows[0][-3:], rows[1][-1]) == (["1.50×", "<1%", "25%"], "2469.12×")
    for kind, words in {
        "markdown": "| 1.50× | &lt;1% | 25% |",
        "csv": ",200,100,200,1.5,0.001,0.25",
        "junit": 'name="idle" value="0.25"',
        "html": ",1.5,0.001,0.25,",
    }.items():
        invoke("report", file, f"--{kind}", tmp_path / kind)
        assert words in (tmp_path / kind).read_text()


def test_a_launch_on_empty_tensors_has_no_traffic_ratio(tmp_path):
    empty = simulated(0, {})
    empty.traffic = Traffic(launches=1, bytes_loaded=0, bytes_stored=0, least_bytes=0)
    status, output = invoke("report", saved(tmp_path / "in.json", [empty]))
    assert (status, "×" in output) == (0, False)


def test_a_cause_that_an_old_file_holds_in_its_notes_alone_is_found(tmp_path):
    file = saved(tmp_path / "old.json", [unchecked(1)])
    document = json.loads(file.read_text())
    del document["results"][0]["unchecked"]
    file.write_text(json.dumps(document))
    assert f"1 result was {NOTE}" in invoke("report", file)[1]


def test_two_kernels_are_never_cut_to_one_name(capsys):
    names = [f"checkouts/{side}/kernels/softmax.py:softmax" for side in ("old", "new")]
    lines = shown(capsys, *(simulated(1, kernel=name) for name in names))
    shortened = [line.split()[0] for line in lines[:-1] if " passed " in line]
    assert shortened == ["…old/kernels/softmax.py:softmax", "…new/kernels/softmax.py:softmax"]
