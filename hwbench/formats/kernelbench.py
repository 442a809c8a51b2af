"""KernelBench's problems: Python files with `Model`, `get_init_inputs` and `get_inputs`."""

import ast
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from hwbench.core.errors import UsageError, describe

SOLUTION_CLASS = "ModelNew"
_REQUIRED = ("Model", "get_init_inputs", "get_inputs")
# Smaller numbers that do not shape an input are strides, axes and the like.
_LEAST_SIZE = 16
_LITERAL = (ast.Constant, ast.Tuple, ast.List, ast.BinOp, ast.UnaryOp)


class ProblemFile:
    """Creating it reads the file, and runs none of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._tree = ast.parse(path.read_bytes(), str(path))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        except (SyntaxError, ValueError) as error:
            raise UsageError(f"{path} is not Python: {describe(error)}") from None
        stated = dict(pair for line in self._tree.body for pair in _whole_numbers(line))
        shaping = self._used_by("get_inputs")
        self.sizes: dict[str, int] = {}
        """The module-level numbers that set shapes. Item 1 of a tuple `shape` is `shape_1`."""
        self.settings: dict[str, int] = {}
        """The other whole numbers."""
        for name, value in stated.items():
            for part, number in _parts(name, value).items():
                is_size = number >= (1 if name in shaping else _LEAST_SIZE)
                (self.sizes if is_size else self.settings)[part] = number

    def executed(self, numbers: Mapping[str, int]) -> ModuleType:
        """The module, with these numbers in place of its own. What it derives from them follows."""
        body = []
        for line in self._tree.body:
            body.append(line)
            for name, value in _whole_numbers(line):
                parts = [numbers.get(part, own) for part, own in _parts(name, value).items()]
                changed = parts[0] if isinstance(value, int) else type(value)(parts)
                body += ast.parse(f"{name} = {changed!r}").body
        module = ModuleType("hwbench_problem")
        module.__file__ = str(self.path)
        exec(compile(ast.Module(body, []), self.path, "exec", dont_inherit=True), vars(module))
        if missing := [name for name in _REQUIRED if not callable(getattr(module, name, None))]:
            raise UsageError(f"it does not define {' or '.join(missing)}")
        return module

    def _used_by(self, function: str) -> set[str]:
        """The module-level names that it reads, directly or through others."""
        reads: dict[str, set[str]] = {}
        for line in self._tree.body:
            names = [node for node in ast.walk(line) if isinstance(node, ast.Name)]
            defined = [node.id for node in names if isinstance(node.ctx, ast.Store)]
            for name in [line.name] if isinstance(line, ast.FunctionDef) else defined:
                reads[name] = {node.id for node in names if isinstance(node.ctx, ast.Load)}
        found, waiting = set(), [function]
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += reads.get(name, ())
        return found


def is_problem(path: Path) -> bool:
    """Whether a file in a folder is meant as one, unlike a helper or a solution beside it."""
    source = path.read_bytes()
    defines = (re.search(rb"\bclass\s+%b\b" % name, source) for name in (b"Model", b"ModelNew"))
    return [bool(found) for found in defines] == [True, False]


def solves(solution: Path, problem: Path) -> bool:
    """By its name: the problem's own, or the one that KernelBench's generator gives it."""
    if solution.name == problem.name:
        levels = (
            re.fullmatch(r"level_?(\d+)", p.resolve().parent.name) for p in (solution, problem)
        )
        return len({level[1] for level in levels if level}) < 2
    generated = re.fullmatch(r"level_(\d+)_problem_(\d+)_sample_\d+_kernel\.py", solution.name)
    level = re.fullmatch(r"level_?(\d+)", problem.resolve().parent.name)
    if not generated or (level and level[1] != generated[1]):
        return False
    return problem.name.startswith(f"{generated[2]}_")


def _whole_numbers(line: ast.stmt) -> Iterator[tuple[str, Any]]:
    """The names that a statement sets to an integer, or a tuple of them, that no name goes into."""
    if not isinstance(line, ast.Assign | ast.AnnAssign) or line.value is None:
        return
    for target in line.targets if isinstance(line, ast.Assign) else [line.target]:
        pairs = [(target, line.value)]
        if isinstance(target, ast.Tuple) and isinstance(line.value, ast.Tuple):
            pairs = list(zip(target.elts, line.value.elts, strict=False))
        for name, expression in pairs:
            parts = (node for node in ast.walk(expression) if isinstance(node, ast.expr))
            if isinstance(name, ast.Name) and all(isinstance(node, _LITERAL) for node in parts):
                try:
                    value = eval(compile(ast.Expression(expression), "", "eval"), {})
                except (ArithmeticError, TypeError):
                    # Running the file says so, with its line.
                    continue
                items = value if isinstance(value, tuple | list) else [value]
                if all(type(item) is int for item in items):
                    yield name.id, value


def _parts(name: str, value: Any) -> dict[str, int]:
    if isinstance(value, int):
        return {name: value}
    return {name if len(value) == 1 else f"{name}_{at}": item for at, item in enumerate(value)}
