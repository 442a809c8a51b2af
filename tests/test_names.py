"""A class's name says which class is meant, wherever a reader meets it."""

import ast
from collections import defaultdict

from environments import ROOT

SOURCE = ("hwbench", "references", "models", "backends", "benchmarks")


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in (path for folder in SOURCE for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert {"Op", "Trainer", "SimulatedDevice"} <= homes.keys()
    assert {name: places for name, places in homes.items() if len(places) > 1} == {}
