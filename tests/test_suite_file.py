import pytest

from hwbench import UsageError
from hwbench.core.settings import Settings, Tolerance
from hwbench.plan.selection import Selection
from hwbench.plan.steps import plan
from hwbench.plan.suite_file import read_suite
from hwbench.plugins.registry import registry
from support import write

CLEAN = """\
cases:
  - op: rms_norm
    rows: [1, 4096]
    dtype: bfloat16
    eps: 0.00001
    grad: true
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
        return [request.case for request in read_suite(tmp_path / "s.yaml")]

    return read


@pytest.mark.parametrize(
    ("typed", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("0.00001", "1e-5").replace("bfloat16", "BF16"), "utf-8"),
        (CLEAN.replace("4096", "4_096").replace("true", "yes"), "utf-8"),
        (
            "---\nversion: 1  # µs\n" + CLEAN.replace("[1, 4096]", "\n      - '1'\n      - 4096"),
            "utf-8",
        ),
    ],
)
def test_files_as_people_type_them(read, typed, encoding):
    assert read(typed, encoding) == read(CLEAN)
    assert [case["rows"] for case in read(CLEAN)] == [1, 4096]


@pytest.mark.parametrize(
    ("name", "sweep", "values"),
    [
        ("rows", "{from: 2, to: 4}", [2, 3, 4]),
        ("rows", "{from: 2.0, to: 3.0}", [2, 3]),
        ("eps", "{from: 1.000, to: 2.000}", [1, 2]),
        ("rows", "{from: 2, to: 9, step: 3}", [2, 5, 8]),
        ("rows", "[7, {from: 256, to: 1e3, times: 2}]", [7, 256, 512]),
        ("eps", "{from: 0.1, to: 0.3, step: 0.1}", [0.1, 0.2, 0.3]),
    ],
)
def test_ranges_include_both_ends(read, name, sweep, values):
    assert [case[name] for case in read(f"cases: [{{op: rms_norm, {name}: {sweep}}}]")] == values


def test_anchors_and_merges(read):
    cases = read("cases:\n- &base {op: softmax, rows: 2, cols: 3}\n- {<<: *base, cols: 5}")
    assert [(case["rows"], case["cols"]) for case in cases] == [(2, 3), (2, 5)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cases", "case", r":1: unknown key 'case'. Did you mean cases"),
        ("cases:", "version: 2\ncases:", ":1: .*version 1"),
        ("rms_norm", "rmsnorm", ":2: .*Did you mean rms_norm"),
        ("op: rms_norm", "cols: 1", ":2: this entry needs `op:`"),
        ("rows", "row", ":3: .*Did you mean rows"),
        ("4096", "4,096", ":3: rows must be a whole number.*'096'"),
        ("4096", "4.096", ":3: rows must be a whole number"),
        ("[1, 4096]", "{from: 1.000, to: 4.000}", ":3: .* could be (1 or 1000|4 or 4000)"),
        ("[1, 4096]", "{from: 1}", ":3: a range needs `to:`"),
        ("[1, 4096]", "[]", ":3: this list is empty"),
        ("[1, 4096]", "{from: 5, to: 1}", ":3: this range does not rise"),
        ("[1, 4096]", "{from: 1, to: 5, step: 0}", ":3: this range does not rise"),
        ("bfloat16", "bfloat61", ":4: .*Did you mean bfloat16"),
        ("bfloat16", "", ":4: expected a single value"),
        ("    dtype", "\tdtype", ":4: not YAML"),
        ("0.00001", "0,00001", ":5: eps must be a finite number"),
        ("0.00001", "!!python/name:os.getpid x", ":5: the tag .* is not allowed"),
        ("grad: true", "rows: 2", ":6: duplicate key 'rows': it is also on line 3"),
        ("grad: true", "rtol: -1", ":6: rtol must be"),
        ("grad: true", "<<: &loop {<<: *loop}", ": .*an alias contains itself"),
    ],
)
def test_errors_give_the_file_the_line_and_the_nearest_name(read, old, new, message):
    with pytest.raises(UsageError, match=r"s\.yaml" + message):
        read(CLEAN.replace(old, new))


@pytest.mark.parametrize(
    "text",
    [
        "cases: [{op: softmax, rows: {from: 1, to: 1e12}}]",
        "cases: [{op: softmax, rows: &n {from: 1, to: 317}, cols: *n}]",
        "cases: [&e {op: softmax, rows: {from: 1, to: 1000}}" + ", *e" * 100 + "]",
    ],
    ids=["range", "sweeps", "aliases"],
)
def test_too_many_cases_are_refused_before_any_is_made(read, monkeypatch, text):
    monkeypatch.setattr("hwbench.plan.suite_file.resolve_case", None)
    with pytest.raises(UsageError, match="more than 100,000 cases"):
        read(text)


def test_kernels_and_bounds_reach_the_plan(tmp_path):
    def steps(text, settings=None, **selected):
        selection = Selection(suites=write(tmp_path / "s.yaml", text), **selected)
        backend = registry().backend("cuda")
        return plan(selection, settings or Settings("cuda"), backend, lambda *_: ["softmax"])

    text = "cases:\n- matmul\n- op: softmax\n  kernels: [triton, k.py:f]\n  rtol: 1e-3"
    plain, tuned = steps(text)
    assert (plain.kernels, plain.tolerance) == (["triton", "torch"], None)
    assert (tuned.kernels, tuned.tolerance) == (
        ["triton", f"{tmp_path}/k.py:f"],
        Tolerance(1e-3, 0),
    )
    (only,) = steps(
        text, Settings("cuda", tolerance=Tolerance(0, 1)), ops="softmax", kernels="torch"
    )
    assert (only.kernels, only.tolerance) == (["torch"], Tolerance(0, 1))
    with pytest.raises(UsageError, match=r"s\.yaml:4: .*Did you mean triton"):
        steps(text.replace("triton", "trition"))


def test_aliases_that_expand_without_end_are_refused(read):
    levels = "".join(f"- &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(12))
    with pytest.raises(UsageError, match="aliases expand to more than"):
        read(f"cases:\n- &a0 softmax\n{levels}")
