"""Known-failures files: their patterns, and that they never make a false pass."""

import csv
import json
from xml.etree import ElementTree

import pytest

import hwbench
from hwbench import UsageError
from hwbench.api.watching import WATCH
from hwbench.plan.case_patterns import CasePattern
from hwbench.plan.known_failures import KnownFailures
from hwbench.report.known import outdated
from hwbench.report.overview import Overview
from hwbench.results.file import read_report, write_report
from hwbench.results.records import CaseError
from made_up import HOSTILE, invoke, report, result
from support import softmax, write

PLAIN = "softmax[rows=5,cols=257,dtype=float32]"
WITH_GRAD = "softmax[rows=5,cols=257,dtype=float32,grad=true]"
SHORT = """
    def softmax(x):
        y = x.float().softmax(-1)
        y[:, 16:] = 0
        return y.to(x.dtype)
    """
NARROW, WIDE = (f"softmax[rows=2,cols={cols},dtype=float16]" for cols in (8, 32))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def known_file(folder, case, reason="too wide", **keys):
    entry = {"case": case, "reason": reason, **keys}
    return write(folder / "known.yaml", json.dumps({"known_failures": [entry]}))


def marked(folder, results, case="softmax[rows>1]", **keys):
    made = report(results)
    KnownFailures([str(known_file(folder, case, **keys))]).apply(made)
    return made


def short(x):
    y = softmax(x)
    y[:, 16:] = 0
    return y


@pytest.mark.parametrize(
    ("pattern", "plain", "with_grad"),
    [
        ("softmax", True, True),
        ("soft", False, False),
        ("*max[dtype=fp32]", True, True),
        ("softmax[ dtype = torch.float16 | Float32 ]", True, True),
        ("softmax[dtype=*16]", False, False),
        ("softmax[grad=yes]", False, True),
        ("softmax[grad=false]", True, False),
        ("softmax[grad!=false]", False, True),
        ("softmax[cols>256,cols<=257]", True, True),
        ("softmax[cols>257]", False, False),
        ("softmax[cols=25]", False, False),
        ("softmax[cols%16!=0]", True, True),
        ("softmax[cols%16=0]", False, False),
        ("*[heads!=1]", False, False),
        ("*[dtype>1]", False, False),
        (PLAIN, True, False),
        ("softmax[dtype=fp32,cols=257,rows=5]", True, False),
        (WITH_GRAD, False, True),
        (PLAIN.replace("]", ",*]"), True, True),
    ],
)
def test_what_a_pattern_matches(pattern, plain, with_grad):
    found = [CasePattern(pattern).matches(case, {"grad": False}) for case in (PLAIN, WITH_GRAD)]
    assert found == [plain, with_grad]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("case: softmax", ":2: this entry needs `reason:`"),
        ("case: softmax\n  reason: ''", ":3: expected a single value"),
        ("cases: softmax\n  reason: r", ":2: unknown key 'cases'. Did you mean case"),
        ("case: softmax[cols\n  reason: r", ":2: malformed pattern"),
        ("case: softmax[cols=>4]\n  reason: r", "malformed condition 'cols=>4'"),
        ("case: softmax[cols>1,024]\n  reason: r", "malformed condition '024'"),
        ("case: softmax[cols>4.096]\n  reason: r", "write it without the point"),
        ("case: softmax[cols>wide]\n  reason: r", "must be a finite number"),
        ("case: softmax[cols%0=1]\n  reason: r", "a divisor must be"),
        ("case: softmax[col>4]\n  reason: r", ":2: unknown softmax parameter 'col'"),
        ("case: softmax[dtype=flot16]\n  reason: r", "Did you mean float16"),
        ("case: softmax[dtype>16]\n  reason: r", "dtype is not a number"),
        ("case: softmax\n  reason: r\n  status: passed", ":4: unknown status"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, lines, message):
    write(tmp_path / "known.yaml", f"known_failures:\n- {lines}\n")
    with pytest.raises(UsageError, match=message):
        KnownFailures(["known.yaml"]).require_valid([(PLAIN, "torch")])


@pytest.mark.parametrize("rest", ["", " []", "\n# - case: softmax"])
def test_a_file_may_have_no_entry_left(tmp_path, rest):
    write(tmp_path / "known.yaml", f"known_failures:{rest}\n")
    made = report([result(1, status="failed")])
    KnownFailures(["known.yaml"]).apply(made)
    assert (made.exit_status, made.known_failures) == (1, [])


@pytest.mark.parametrize(
    ("keys", "status"),
    [
        ({}, 0),
        ({"kernel": ["other", "src/mine.py:f"], "backend": "cuda", "device": "*h1*"}, 0),
        ({"kernel": "f", "mode": "device", "status": "failed"}, 0),
        ({"kernel": "./src/../src/mine.py:f"}, 0),
        ({"kernel": "mine.py:f"}, 1),
        ({"backend": "rocm"}, 1),
        ({"device": "H1"}, 1),
        ({"mode": "sim"}, 1),
        ({"status": ["crashed", "timeout"]}, 1),
    ],
)
def test_an_entry_excuses_only_what_it_names(tmp_path, keys, status):
    results = [
        result(n, status=s, kernel="src/mine.py:f") for n, s in enumerate(["passed", "failed"], 1)
    ]
    made = marked(tmp_path, results, **keys)
    assert (made.exit_status, made.results[1].status) == (status, "failed")


@pytest.mark.parametrize(
    "other",
    [
        result(1, status="unsupported"),
        result(1, also_passes="any empty tensor"),
        result(1, kernel="torch"),
        result(1, op="rope", case="rope[rows=1]"),
    ],
)
def test_known_failures_alone_are_no_success(tmp_path, other):
    made = marked(tmp_path, [other, result(2, status="failed")])
    assert made.exit_status == 2
    assert made.shortfall().startswith("triton passed no case of softmax")
    assert Overview({"": made}).verdict == "Not all was checked"


def test_what_is_not_the_kernels_fault_is_not_excused(tmp_path):
    assert marked(tmp_path, [result(1), result(2, status="crashed", killed=True)]).exit_status == 1
    made = marked(tmp_path, [result(1), result(2, status="failed")])
    made.errors = [CaseError(case=PLAIN, kernel="triton", phase="judge", message="the reference")]
    assert (made.exit_status, made.shortfall()) == (2, "the reference")


@pytest.mark.parametrize(
    ("second", "third", "words"),
    [
        ({}, {}, "softmax[rows>1] now passes: remove it"),
        (*[{"mode": "sim", "device": "cuda:sim"}] * 2, "now passes, though not compiled"),
        ({}, {"status": "failed"}, "passes 1 of its 2 results, such as triton on softmax[rows=2,"),
        ({"status": "unsupported"}, {"status": "skipped"}, "matches no result that failed"),
        ({"case": "softmax[rows=1]"}, {"case": "softmax[rows=0]"}, "match nothing in this run"),
        ({"also_passes": "any empty tensor"}, {"status": "failed"}, None),
    ],
)
def test_an_entry_that_is_out_of_date_is_reported(tmp_path, second, third, words):
    made = marked(tmp_path, [result(1), result(2, **second), result(3, **third)])
    assert made.exit_status == 0
    assert [words in said for said in outdated(made.known_failures)] == [True] * bool(words)


def test_no_report_shows_one_as_a_pass(tmp_path):
    made = report([result(1), result(2, status="failed")])
    write_report(tmp_path / "r.json", made)
    known_file(tmp_path, ["softmax[rows=2]", "rope"], reason=HOSTILE[0])
    given = ["report", "r.json", "--known-failures", "known.yaml"]
    formats = ("html", "markdown", "csv", "junit")
    assert invoke(*given, *(word for name in formats for word in (f"--{name}", name)))[0] == 0
    html, markdown, table, junit = ((tmp_path / name).read_text() for name in formats)
    for text in (invoke(*given)[1], html, markdown):
        assert "1 passed, 1 known failure" in text and "failed (known)" in text
    assert all("match nothing in this run: rope" in text for text in (html, markdown, junit))
    assert markdown.startswith("## hwbench: Passed, with 1 known failure")
    assert "<img src=evil" not in html
    rows = [(row["status"], row["known_failure"]) for row in csv.DictReader(table.splitlines())]
    assert rows == [("passed", ""), ("failed", HOSTILE[0])]
    root = ElementTree.fromstring(junit)
    assert [root.get(name) for name in ("tests", "skipped", "failures")] == ["2", "1", "0"]


def test_a_file_that_calls_a_pass_a_known_failure_is_refused(tmp_path):
    write_report(tmp_path / "r.json", report([result(1, known_failure="no")]))
    with pytest.raises(UsageError, match="can be a known failure"):
        read_report(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("before", "now", "status"),
    [
        ("passed", "failed", 1),
        ("failed", "failed", 0),
        ("unsupported", "failed", 0),
        (None, "failed", 0),
        (None, "crashed", 1),
        ("failed", "crashed", 1),
        ("failed", "passed", 0),
    ],
)
def test_listing_a_regression_does_not_hide_it_from_compare(tmp_path, before, now, status):
    for name, found in (("old", before), ("new", now)):
        results = [result(1), *([result(2, status=found)] if found else [])]
        write_report(tmp_path / name, marked(tmp_path, results, status="failed"))
    assert invoke("compare", "old", "new")[0] == status


def test_compare_gives_no_pass_to_known_failures_alone(tmp_path):
    write_report(tmp_path / "r", marked(tmp_path, [result(2, status="failed")]))
    status, output = invoke("compare", "r", "r")
    assert (status, "passed no case" in output) == (2, True)


def test_check_goes_on_past_them_and_needs_a_pass(tmp_path):
    file = known_file(tmp_path, "softmax[cols>4]", kernel=f"{__file__}:short")
    options = {"backend": "cpu", "known_failures": file}
    # As outside pytest, which would show this test as xfailed.
    WATCH.set(None)
    with pytest.warns(UserWarning, match="passes 1 of its 2 results"):
        made = hwbench.check("softmax", short, case=[WIDE, NARROW], **options)
    assert [(r.status, r.known_failure) for r in made.results] == [
        ("failed", "too wide"),
        ("passed", None),
    ]
    with pytest.raises(AssertionError, match="short passed no case of softmax"):
        hwbench.check("softmax", short, case=WIDE, **options)
    with pytest.raises(AssertionError, match="failed on"):
        hwbench.check("softmax", lambda x: short(x), case=[WIDE, NARROW], shrink=False, **options)


def test_a_resumed_run_is_marked_by_the_file_as_it_is_now(tmp_path):
    write(tmp_path / "short.py", SHORT)
    options = {"backend": "cpu", "kernel": "short.py:softmax", "case": [NARROW, WIDE]}
    options |= {"test": "precision", "json": "r.json"}
    first = hwbench.run(known_failures=known_file(tmp_path, WIDE).name, **options)
    assert (first.exit_status, read_report(tmp_path / "r.json").exit_status) == (0, 0)
    assert first.environment.command.endswith("--known-failures known.yaml")
    assert first.results[1].diagnosis.smallest_case is None
    again = hwbench.run(resume=True, **options)
    assert (again.environment.reused, again.exit_status, again.known_failures) == (2, 1, [])


def test_in_pytest_they_are_xfailed(pytester):
    pytester.makepyfile(
        short=SHORT + "\n    def wrong_softmax(x): return x * 0",
        test_short="""
        import hwbench
        from short import softmax

        options = dict(backend="cpu", suite="cases.yaml")
        test_all = hwbench.conformance(kernel="short.py:softmax", **options)
        test_wrong = hwbench.conformance(
            kernel="short.py:wrong_softmax", known_failures="wrong.yaml", **options
        )

        def test_check():
            hwbench.check("softmax", softmax, **options)

        def test_later_assertions_count():
            assert hwbench.check("softmax", softmax, **options) is None
        """,
    )
    write(pytester.path / "cases.yaml", json.dumps({"cases": [NARROW, WIDE]}))
    known_file(pytester.path, "softmax", kernel="wrong_softmax").rename("wrong.yaml")
    known_file(pytester.path, ["softmax[cols>4]", "rope"], kernel="short.py:softmax")
    outcome = pytester.runpytest_subprocess("--hw-known-failures=known.yaml", "--junitxml=j.xml")
    outcome.assert_outcomes(passed=2, xfailed=4, failed=2)
    outcome.stdout.fnmatch_lines(
        ["it passed no case*", "*passes 3 of its 6 results*", "*match nothing in this run: rope*"]
    )
    first = ElementTree.parse(pytester.path / "j.xml").find(".//testcase")
    facts = {found.get("name"): found.get("value") for found in first.iter("property")}
    assert facts["device"] and facts["backend"] == "cpu" and 0 < float(facts["error_ratio"]) < 1
