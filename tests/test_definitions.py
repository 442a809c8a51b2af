"""FlashInfer Trace and SOL-ExecBench files. These are small ones in their format."""

import json

import pytest
import torch
from safetensors.torch import save_file

import hwbench
from hwbench import UsageError
from hwbench.formats.flashinfer import read_solution
from hwbench.plan.catalogue import OwnOps
from hwbench.plan.selection import Selection

REFERENCE = """import torch

def offsets(axes, device):
    return {"starts": torch.linspace(0, axes["tokens"], axes["edges"], device=device).int()}

@torch.no_grad()
def run(x, starts, scale):
    assert x.shape[1] == 8
    total = torch.zeros(len(starts) - 1, 8)
    for at in range(len(total)):
        total[at] = x[starts[at].item() : starts[at + 1].item()].float().sum(0) * scale
    return total.to(x.dtype), total.amax(1)
"""
DEFINITION = {
    "name": "pool-h8",
    "axes": {
        "tokens": {"type": "var"},
        "batch": {"type": "var"},
        "width": {"type": "const", "value": 8},
        "edges": {"type": "expr", "expression": "batch + 1"},
    },
    "constraints": ["batch <= tokens", "tokens == starts[-1].item()"],
    "inputs": {
        "x": {"shape": ["tokens", "width"], "dtype": "bfloat16"},
        "starts": {"shape": ["edges"], "dtype": "int32"},
        "scale": {"shape": None, "dtype": "float32"},
    },
    "outputs": {
        "total": {"shape": ["batch", "width"], "dtype": "bfloat16"},
        "peak": {"shape": ["batch"], "dtype": "float32"},
    },
    "custom_inputs_entrypoint": "offsets",
    "reference": REFERENCE,
}
STORED = {"type": "safetensors", "path": "./blob/starts.safetensors", "tensor_key": "starts"}
HELPER = """import torch
def sums(x, starts, scale):
    return torch.stack([p.sum(0) for p in x.float().split(starts.diff().tolist())]) * scale
"""
FILLS = """from .sums import sums
def run(a, b, c, d, e):
    d[:] = found = sums(a, b, c)
    e[:] = found.amax(1)
"""
# It has the first workload's scale built in.
RETURNS = """from sums import sums
def run(x, starts, scale):
    found = sums(x, starts, 0.5)
    return found.to(x.dtype), found.amax(1)
"""


def workload(uuid, tokens, starts, scale=0.5):
    inputs = {
        "x": {"type": "random"},
        "starts": starts,
        "scale": {"type": "scalar", "value": scale},
    }
    return {"uuid": uuid, "axes": {"tokens": tokens, "batch": 2}, "inputs": inputs}


def solution(main, **spec):
    sources = [{"path": "src/main.py", "content": main}, {"path": "src/sums.py", "content": HELPER}]
    spec = {"language": "python", "entry_point": "src/main.py::run", **spec}
    return {"name": "mine", "definition": "pool-h8", "spec": spec, "sources": sources}


def save(path, *objects):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(one) + "\n" for one in objects))
    return path


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = tmp_path / "data"
    save(root / "definitions/pool/pool.json", DEFINITION)
    wrapped = {"definition": "pool-h8", "solution": None, "workload": workload("a", 9, STORED)}
    save(root / "workloads/pool/pool.jsonl", wrapped, workload("b", 30, {"type": "custom"}, 2))
    (root / "blob").mkdir()
    save_file({"starts": torch.tensor([0, 2, 9]).int()}, root / "blob/starts.safetensors")
    return root


def cases(problem, **sizes):
    selection = Selection(own=OwnOps(problems=[str(problem)], sizes=sizes))
    return [case.id for case in selection.cases_of("pool_h8", ["smoke"])], list(selection.gaps)


def test_solutions_of_both_styles_run_on_each_workload(data):
    save(data / "solutions/fills.json", solution(FILLS))
    save(data / "solutions/returns.json", solution(RETURNS, destination_passing_style=False))
    save(data / "solutions/native.json", solution("", language="cuda"))
    report = hwbench.run(backend="cpu", test="precision", problem="data", kernel="data/solutions")
    statuses = {(r.kernel.rpartition("/")[2], r.case): r.status for r in report.results if r.stated}
    first = "pool_h8[tokens=9,batch=2,dtype=bfloat16]"
    second = "pool_h8[tokens=30,batch=2,dtype=bfloat16,scale=2.0,workload=b]"
    assert statuses == {
        ("fills.json", first): "passed",
        ("fills.json", second): "passed",
        ("returns.json", first): "passed",
        ("returns.json", second): "failed",
    }
    assert "is in cuda" in report.environment.notes[0]
    assert {"data/blob/starts.safetensors", "data/solutions/fills.json"} <= set(
        report.environment.sources
    )


def test_an_axis_can_be_set_where_the_workloads_data_allows(data):
    ids, gaps = cases(data, batch=3)
    assert ids == ["pool_h8[tokens=30,batch=3,dtype=bfloat16,scale=2.0,workload=b]"]
    assert "these axes need" in gaps[0]
    assert "needs batch <= tokens" in cases(data, batch=31)[1][0]


def test_a_workload_beside_its_definition_is_found_as_windows_saves_it(tmp_path):
    path = save(tmp_path / "definition.json", DEFINITION)
    line = json.dumps(workload("only", 5, {"type": "custom"}))
    (tmp_path / "workload.jsonl").write_bytes(f"\ufeff{line}\r\n\r\n".encode())
    assert cases(path)[0][0] == "pool_h8[tokens=5,batch=2,dtype=bfloat16]"


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        ({**STORED, "path": "../outside.safetensors"}, "pool.jsonl:1.*leads outside"),
        ({**STORED, "path": "/absolute.safetensors"}, "leads outside"),
        ({**STORED, "path": "blob/link.safetensors"}, "is a link that leads outside"),
        ({**STORED, "path": "blob/none.safetensors"}, "is missing"),
        ({**STORED, "path": "blob/pointer.safetensors"}, "git lfs pull"),
        ({**STORED, "tensor_key": "ends"}, "cannot read ends"),
        ({"type": "scalar", "value": 1}, "starts is a tensor"),
        ({"type": "safetensors"}, "needs `path`"),
    ],
)
def test_a_bad_workload_says_why(data, starts, message):
    outside = data.with_name("outside.safetensors")
    outside.write_bytes((data / "blob/starts.safetensors").read_bytes())
    (data / "blob/link.safetensors").symlink_to(outside)
    (data / "blob/pointer.safetensors").write_text("version 1\noid sha256:0\nsize 12\n")
    save(data / "workloads/pool/pool.jsonl", workload("a", 9, starts))
    with pytest.raises(UsageError, match=message):
        cases(data / "definitions/pool/pool.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reference": "def go(): pass"}, "does not define run"),
        ({"reference": "def run(:"}, "does not load: SyntaxError"),
        ({"reference": REFERENCE.replace("== 8", "== 9")}, r"AssertionError.*reference:8\)"),
        ({"axes": {}}, "x has the axis 'tokens'"),
        ({"outputs": {"y": {"shape": [], "dtype": "float4_e2m1"}}}, "y is float4_e2m1"),
        ({"inputs": None}, "inputs: Input should be"),
    ],
)
def test_a_bad_definition_says_why(data, changes, message):
    with pytest.raises(UsageError, match=message):
        cases(save(data / "definitions/pool/pool.json", {**DEFINITION, **changes}))


@pytest.mark.parametrize("path", ["../main.py", "/main.py", "a/../../main.py"])
def test_a_solutions_sources_stay_in_their_folder(tmp_path, path):
    given = solution("")
    given["sources"][1]["path"] = path
    with pytest.raises(UsageError, match="leads outside"):
        read_solution(save(tmp_path / "solution.json", given))
