"""Rewrites a kernel so that its operators, calls and loops go through the engine's runtime.

Each line keeps its number. `a + b` becomes `_simulator.Add(a, b)`, `f(x)` becomes
`_simulator.function(f)(x)`, and so on for the names that `language` defines.
"""

import ast
import copy
import linecache
from collections.abc import Callable
from functools import cache
from types import CellType, CodeType, FunctionType
from typing import Any

from hwbench_portable.kernel_source import source_of
from hwbench_portable.simulator.engine.sites import RUNTIME


def rewritten(jitted: Any, runtime: object) -> Callable[..., Any]:
    function = jitted.fn
    code = _code(source_of(jitted), function.__code__, function.__code__.co_filename)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells[RUNTIME] = CellType(runtime)
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


@cache
def _code(source: str, original: CodeType, file: str) -> CodeType:
    """Code objects from different files may be equal, which is why `file` is part of the key."""
    # The code's first line is that of its decorator.
    first = original.co_firstlineno
    lines = enumerate(linecache.getlines(file)[first - 1 :], first)
    first = next((number for number, line in lines if line.lstrip().startswith("def ")), first)
    tree = ast.increment_lineno(ast.parse(source), first - 1)
    definition = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    definition.returns = None
    parameters = definition.args
    parameters.defaults, parameters.kw_defaults = [], [None] * len(parameters.kwonlyargs)
    for node in ast.walk(parameters):
        if isinstance(node, ast.arg):
            node.annotation = None
    body = ast.Module(definition.body, [])
    definition.body = _Rewriter().visit(body).body
    # Inside a function whose parameters they are, these names become the kernel's free variables.
    module = ast.parse(f"def enclosing({', '.join((RUNTIME, *original.co_freevars))}): pass")
    (enclosing,) = module.body
    assert isinstance(enclosing, ast.FunctionDef)
    name, definition.name = definition.name, "<kernel>"
    enclosing.body = [definition]
    code = compile(ast.fix_missing_locations(module), file, "exec", dont_inherit=True)
    for _ in range(2):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code.replace(co_name=name, co_qualname=name)


def _runtime(name: str, at: ast.AST, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(RUNTIME, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), at)


def _deferred(value: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)


def _index(node: ast.expr) -> ast.expr:
    """What stands between the brackets, as a value."""
    brackets = ast.Attribute(ast.Name(RUNTIME, ast.Load()), "brackets", ast.Load())
    return ast.Subscript(brackets, node, ast.Load())


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._constexprs: set[str] = set()

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return _runtime(type(node.op).__name__, node, self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        return _runtime(type(node.op).__name__, node, self.visit(node.operand))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._joined(type(node.op).__name__, node, list(map(self.visit, node.values)))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        values = [self.visit(value) for value in (node.left, *node.comparators)]
        pairs = [
            _runtime(type(operator).__name__, node, *values[at : at + 2])
            for at, operator in enumerate(node.ops)
        ]
        return self._joined("And", node, pairs)

    def _joined(self, name: str, at: ast.AST, values: list[ast.expr]) -> ast.expr:
        if len(values) == 1:
            return values[0]
        return _runtime(name, at, values[0], _deferred(self._joined(name, at, values[1:])))

    def visit_Call(self, node: ast.Call) -> ast.Call:
        called = node.func
        if isinstance(called, ast.Attribute):
            node.func = _runtime(
                "method", node, self.visit(called.value), ast.Constant(called.attr)
            )
        else:
            node.func = _runtime("function", node, self.visit(called))
        node.args = list(map(self.visit, node.args))
        node.keywords = list(map(self.visit, node.keywords))
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        if not isinstance(call := node.value, ast.Call):
            node.value = self.visit(call)
            return node
        called, first = ast.unparse(call.func), next(iter(call.args), None)
        node.value = self.visit(call)
        if "atomic_" in called:
            call.func = _runtime("unused", call, call.func)
        # A hint marks the value that it is given, whether or not its result is used.
        elif called.endswith(".max_constancy") and isinstance(first, ast.Name):
            return ast.copy_location(ast.Assign([ast.Name(first.id, ast.Store())], call), node)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        return _runtime("attribute", node, self.visit(node.value), ast.Constant(node.attr))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        return _runtime("item", node, self.visit(node.value), _index(self.visit(node.slice)))

    def visit_List(self, node: ast.List) -> ast.expr:
        return ast.copy_location(ast.Tuple(list(map(self.visit, node.elts)), node.ctx), node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        self.generic_visit(node)
        return _runtime("plain", node, node)

    def visit_Assign(self, node: ast.Assign) -> ast.Assign:
        target, value = node.targets[0], self.visit(node.value)
        if isinstance(target, ast.Subscript):
            whole, index = self.visit(copy.deepcopy(target.value)), self.visit(target.slice)
            value = _runtime("replaced", node, whole, _index(index), value)
            node.targets[0] = target.value
            target.value.ctx = ast.Store()  # type: ignore[attr-defined]
        elif isinstance(target, ast.Tuple | ast.List):
            value = _runtime("unpacked", node, value)
        elif getattr(target, "id", None) not in self._constexprs:
            value = _runtime("assigned", node, value)
        node.value = value
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.Assign:
        current = copy.deepcopy(node.target)
        current.ctx = ast.Load()
        value = ast.copy_location(ast.BinOp(current, node.op, node.value), node)
        return self.visit_Assign(ast.copy_location(ast.Assign([node.target], value), node))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if "constexpr" in ast.unparse(node.annotation):
            self._constexprs.add(ast.unparse(node.target))
        if node.value is None:
            return ast.copy_location(ast.Pass(), node)
        return self.visit_Assign(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return [node]
        turns = f"{RUNTIME}_turns_{node.lineno}"
        node.iter = ast.NamedExpr(ast.Name(turns, ast.Store()), node.iter)
        spent = ast.Assign([node.target], _runtime("spent_counter", node.target))
        is_loop = _runtime("is_loop", node, ast.Name(turns, ast.Load()))
        return [node, ast.copy_location(ast.If(is_loop, [spent], []), node)]

    def visit_While(self, node: ast.While) -> ast.While:
        self.generic_visit(node)
        node.test = _runtime("goes_on", node.test, node.test, ast.Constant(id(node)))
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        self.generic_visit(node)
        check = _runtime("asserted", node, node.test, node.msg or ast.Constant(""))
        return ast.copy_location(ast.Expr(check), node)
