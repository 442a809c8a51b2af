"""Which code each op last passed the self-test's twenty seeds with. `make selftest` writes it."""

import ast
import hashlib
import json
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import grimp
from filelock import FileLock

import hwbench

RECORD = Path(__file__).with_name("data") / "selftest-record.json"
REFERENCES = "hwbench_references"
# What makes the cases, the inputs and the bounds, and gives the verdict.
JUDGE = ("verify/**/*.py", "core/*.py", "runner/selftest.py")
# But for these, which do the same on every seed.
PLUMBING = (
    *("backend", "command", "device", "errors", "external", "files", "global_state", "phases"),
    *("settings", "text"),
)
# torch rounds the variants' results, and gguf holds the formats' tables.
LIBRARIES = ("torch", "gguf")


def meaning(source):
    """The source without its comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(getattr(node, "body", None), list):
            node.body = [
                statement
                for statement in node.body
                if not (isinstance(statement, ast.Expr) and type(statement.value) is ast.Constant)
            ]
    return ast.unparse(tree)


def digest(files, *facts):
    meanings = sorted(meaning(file.read_bytes()) for file in files)
    return hashlib.sha256(repr((meanings, facts)).encode()).hexdigest()[:16]


def judge_files():
    package = Path(hwbench.__file__).parent
    found = {pattern: list(package.glob(pattern)) for pattern in JUDGE}
    assert all(found.values()), f"a part of the judge has moved: {found}"
    plumbing = {package / "core" / f"{name}.py" for name in PLUMBING}
    return [file for files in found.values() for file in files if file not in plumbing]


def op_files(op):
    """The modules that hold it or one of its functions, and all that they import."""
    graph = _imports()
    functions = [op.reference, *op.mutants, *op.variants]
    homes = {getattr(function, "__module__", None) for function in functions} & graph.modules
    for name in graph.modules:
        if any(value is op for value in vars(import_module(name)).values()):
            homes.add(name)
    assert homes, f"{op.name} is not defined in {REFERENCES}"
    modules = homes.union(*map(graph.find_upstream_modules, homes))
    return [Path(import_module(name).__file__) for name in modules]


@cache
def _imports():
    return grimp.build_graph(REFERENCES, cache_dir=None)


@cache
def _judge_digest():
    # A build's label, as in 2.13.0+cpu, is the machine's affair.
    return digest(judge_files(), *(version(name).partition("+")[0] for name in LIBRARIES))


def entry_for(op):
    return f"op {digest(op_files(op))}, judge {_judge_digest()}"


def read():
    return json.loads(RECORD.read_bytes())


def write(name, entry, lock):
    with FileLock(lock):
        draft = RECORD.with_suffix(".draft")
        draft.write_text(json.dumps({**read(), name: entry}, indent=2, sort_keys=True) + "\n")
        draft.replace(RECORD)
