"""The report formats, read back by parsers. tests/test_page.py tries the page in a browser."""

import csv
from xml.etree import ElementTree

import pytest
import torch
from markdown_it import MarkdownIt

from hwbench import UsageError
from hwbench.report.overview import Overview
from hwbench.report.sweeps import sweeps
from hwbench.results.file import write_report
from hwbench.results.records import Roof
from hwbench.verify.error_map import ErrorGrid
from made_up import HOSTILE, hostile_results, invoke, report, result, saved, timing
from support import command, evaluate, softmax

STATUSES = ["passed", "failed", "crashed", "timeout", "unsupported", "skipped"]


def rendered(tmp_path, option, results, **options):
    file = saved(tmp_path / "in.json", results, **options)
    assert invoke("report", file, f"--{option}", tmp_path / "out") == (0, "")
    return (tmp_path / "out").read_text()


def test_every_format_comes_without_torch(tmp_path):
    file = saved(tmp_path / "in.json", [result(1, timing(5)), result(2, status="failed")])
    formats = ("html", "markdown", "csv", "junit")
    options = [word for name in formats for word in (f"--{name}", tmp_path / name)]
    done = command("report", file, *options, PYTHONPROFILEIMPORTTIME="1")
    assert (done.returncode, "torch" in done.stderr) == (0, False)
    assert all("softmax[rows=2," in (tmp_path / name).read_text() for name in formats)


def test_csv_holds_the_figures_and_no_formula(tmp_path):
    results = [result(1, timing(5)), *hostile_results()]
    rows = list(csv.DictReader(rendered(tmp_path, "csv", results).splitlines()))
    assert len(rows) == len(results)
    assert (float(rows[0]["median_us"]), rows[-1]["median_us"]) == (results[0].timing.median_us, "")
    assert "'=1+1" in {row["kernel"] for row in rows}
    for cell in (part for row in rows for text in row.values() for part in text.split(";")):
        assert cell.isprintable()
        assert not cell.lstrip(' "').startswith(tuple("=+-@"))


def test_junit_counts_each_status(tmp_path):
    results = [result(at, status=status) for at, status in enumerate(STATUSES)]
    root = ElementTree.fromstring(rendered(tmp_path, "junit", results))
    counts = {"tests": "6", "failures": "1", "errors": "2", "skipped": "2"}
    assert root.attrib.items() >= counts.items() <= root[0].attrib.items()
    assert root.find(".//failure").text == "y[0] is 1, expected 2\nrerun: hwbench run"


@pytest.mark.parametrize(("status", "interrupted"), [("passed", True), ("skipped", False)])
def test_an_unfinished_or_empty_run_is_not_green(tmp_path, status, interrupted):
    results = [result(1, status=status)]
    assert (
        ElementTree.fromstring(rendered(tmp_path, "junit", results, interrupted=interrupted)).get(
            "errors"
        )
        == "1"
    )
    assert "Passed" not in rendered(tmp_path, "markdown", results, interrupted=interrupted)


def test_junit_keeps_text_as_text(tmp_path):
    root = ElementTree.fromstring(rendered(tmp_path, "junit", hostile_results(), model=HOSTILE[0]))
    tags = {
        "testsuites",
        "testsuite",
        "properties",
        "property",
        "testcase",
        "failure",
        "system-out",
    }
    assert {element.tag for element in root.iter()} == tags
    assert HOSTILE[0] in {failure.get("message") for failure in root.iter("failure")}


def test_markdown_keeps_text_as_text(tmp_path):
    results = hostile_results()
    text = rendered(tmp_path, "markdown", results, model=HOSTILE[0])
    blocks = MarkdownIt().enable("table").parse(text)
    inline = [token for block in blocks for token in block.children or ()]
    assert {token.type for token in inline} == {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
    }
    assert "html_block" not in {block.type for block in blocks}
    assert not any("evil" in token.content for token in inline if token.type == "text")
    assert {HOSTILE[0], "a|evil `` b"} <= {t.content for t in inline if t.type == "code_inline"}


def test_markdown_fits_a_comment_and_leads_with_failures(tmp_path):
    results = [result(at, status="passed" if at < 2000 else "failed") for at in range(2500)]
    text = rendered(tmp_path, "markdown", results)
    assert len(text) < 65536
    assert "2000 passed, 500 failed" in text
    assert "more did not fit" in text
    assert ("rows=2000," in text, "rows=0," in text) == (True, False)


def test_the_terminal_keeps_text_as_text(tmp_path):
    file = saved(tmp_path / "in.json", hostile_results(), model="\x1b[2J")
    other = saved(tmp_path / "other.json", [result(4, kernel=HOSTILE[4])])
    for arguments in (["report", file], ["compare", file, file], ["compare", other, file]):
        output = invoke(*arguments)[1]
        assert "\\x1b[2J" in output
        assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize("option", ["html", "markdown", "junit"])
def test_simulation_is_marked(tmp_path, option):
    simulated = result(1, mode="sim", backend="npu", device="npu:sim")
    assert "simulated" in rendered(tmp_path, option, [simulated]).replace(".simulated", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--html", "in.json"], "is also an input"),
        (["--html", "other.json"], "named like results"),
        (["--csv", "out", "--junit", "./out"], "also the file for --csv"),
        (["--csv", "new", "missing.json"], "cannot read"),
        (["--csv", "out"], "which is not hwbench's report"),
        (["--csv", "x" * 300], "cannot write .* too long"),
    ],
)
def test_nothing_is_overwritten_by_mistake(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    files = [saved(tmp_path / name, [result(1)]) for name in ("in.json", "other.json", "out")]
    before = [file.read_bytes() for file in files]
    with pytest.raises(UsageError, match=message):
        invoke("report", "in.json", *options)
    assert [file.read_bytes() for file in files] == before


@pytest.mark.parametrize("option", ["html", "markdown", "csv", "junit", None])
def test_declared_arithmetic_is_in_every_report(tmp_path, option):
    made, file = report([result(1)]), tmp_path / "in.json"
    made.environment.devices["cuda:0"].arithmetic = "exp errs by up to 64 ulp"
    write_report(file, made)
    printed = invoke("report", file, *([f"--{option}", tmp_path / "out"] if option else []))[1]
    assert "exp errs by up to 64 ulp" in (printed or (tmp_path / "out").read_text())


@pytest.mark.parametrize(
    ("roof", "word"),
    [
        (None, "absent"),
        (Roof(gb_per_s=1, stated=["memory"]), "stated"),
        (Roof(gb_per_s=1, tflop_per_s=1, stated=["matrix"]), "measured"),
    ],
)
def test_every_report_says_whence_the_peaks(tmp_path, roof, word):
    results = [result(1, timing(5, roof=roof, limited_by=roof and "memory"))]
    # With no point for a roofline, which is slow to draw.
    results[0].timing.tflop_per_s = None
    assert all(
        f"peaks {word}" in rendered(tmp_path, kind, results) for kind in ("html", "markdown")
    )
    assert next(csv.DictReader(rendered(tmp_path, "csv", results).splitlines()))["peaks"] == word
    assert f'name="peaks" value="{word}"' in rendered(tmp_path, "junit", results)
    assert f"({word})" in invoke("report", tmp_path / "in.json")[1]


def test_files_keep_their_devices_apart_and_the_odd_card_shows():
    runs = {
        name: report([result(1, timing(time))])
        for name, time in zip("abc", (10, 10, 13), strict=True)
    }
    expected = {"a/cuda:0": 1, "b/cuda:0": 1, "c/cuda:0": 1.3}
    assert Overview(runs).relative_times() == pytest.approx(expected, rel=0.02)


def test_a_sweep_varies_one_size():
    results = [result(rows, timing(5), cols=cols) for rows in (64, 1, 8) for cols in (16, 32)]
    found = {sweep.cases: [size for size, _ in sweep.points] for sweep in sweeps(results)}
    assert found == {f"softmax[rows=*,cols={cols},dtype=float16]": [1, 8, 64] for cols in (16, 32)}


def test_the_error_map_shows_where():
    def wrong_corner(x):
        y = softmax(x)
        y[2:, 3:] += 1
        return y

    found = evaluate("softmax[rows=3,cols=5]", wrong_corner).diagnosis.error_map
    assert (found.output, found.shape, found.cells) == ("y", [3, 5], ["00000", "00000", "00099"])


def test_the_error_map_of_a_large_output_loses_no_lone_error():
    wrong = torch.zeros(4, 25, 1000, dtype=torch.bool)
    wrong[0, 0, 0] = wrong[2:, :, 500:] = True
    grid = ErrorGrid(wrong.shape)
    grid.add(0, wrong[:3]), grid.add(3, wrong[3:])
    assert grid.map("y").cells == ["1" + "0" * 47, *["0" * 48] * 11, *["0" * 24 + "9" * 24] * 12]
