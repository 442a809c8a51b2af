"""The code on which an op's self-test depends: its own, and the judge's."""

from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import grimp

import hwbench
from record import digest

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
