"""A launch as JSON: the kernel's source with all that it calls and reads, and its specialisation.

The toolchain's Python has no torch and may be older than ours, so it cannot import the kernel's
file. A value is a JSON scalar, or a list whose first item names its kind for `server`.
"""

import ast
import enum
import linecache
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import triton.language as tl

from hwbench import Unavailable
from hwbench_portable.kernel_source import source_of

_DECORATORS = {
    "JITFunction": "jit",
    "InterpretedFunction": "jit",
    "ConstexprFunction": "constexpr_function",
}


def describe(
    kernel: Any,
    arguments: Mapping[str, Any],
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """Launches that Triton's JIT would compile once have equal descriptions."""
    values = _Values()
    values.encode(kernel)
    constant, free = constexprs(kernel), unspecialised(kernel)
    given = {
        name: values.encode(value) if name in constant else values.stand_in(value, name not in free)
        for name, value in arguments.items()
    }
    chosen = {name: values.encode(options[name]) for name in sorted(options)}
    return {"arguments": given, "options": chosen, "functions": values.functions}


def constexprs(kernel: Any) -> list[str]:
    """As the JIT reads them: an annotation may be a string."""
    return [name for name, kind in kernel.fn.__annotations__.items() if "constexpr" in str(kind)]


def unspecialised(kernel: Any, setting: str = "do_not_specialize") -> list[str]:
    """The setting lists names or positions."""
    listed, names = _settings(kernel).get(setting) or (), kernel.fn.__code__.co_varnames
    return [names[item] if isinstance(item, int) else item for item in listed]


def _settings(wrapper: Any) -> Mapping[str, Any]:
    return getattr(wrapper, "kwargs", None) or vars(wrapper)


class _Values:
    def __init__(self) -> None:
        self.functions: list[dict[str, Any]] = []
        self._numbers: dict[int, int] = {}

    def stand_in(self, value: Any, specialised: bool) -> Any:
        """One value for all those of the same type and alignment, which is all the JIT looks at."""
        if type(value) is int and not (specialised and value == 1):
            wide = 2**63 if value >= 2**63 else 16 if -(2**31) <= value < 2**31 else 2**32
            return wide + (not specialised or value % 16 != 0)
        if isinstance(value, float):
            return 0.5
        if hasattr(value, "data_ptr"):
            # Some chips address a buffer of under 2 GiB with 32 bits.
            small = getattr(value, "base", value).untyped_storage().nbytes() < 2**31
            return ["tensor", str(value.dtype), value.data_ptr() % 16 == 0, small]
        if hasattr(value, "block_shape"):
            return ["descriptor", self.stand_in(value.base, True), list(value.block_shape)]
        if isinstance(value, tuple):
            return _sequence(value, [self.stand_in(item, specialised) for item in value])
        return self.encode(value)

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, tl.constexpr):
            return ["constexpr", self.encode(value.value)]
        if isinstance(value, tl.pointer_type):
            return ["pointer", self.encode(value.element_ty)]
        if isinstance(value, tl.dtype):
            return ["dtype", value.name]
        if isinstance(value, tuple | list):
            return _sequence(value, [self.encode(item) for item in value])
        if isinstance(value, enum.Enum):
            return ["member", self.encode(type(value)), value.name]
        if isinstance(value, float):
            return float(value)
        if isinstance(value, ModuleType) and _is_shared(value.__name__):
            return ["import", value.__name__]
        defined = getattr(value, "fn", value)
        module, name = getattr(defined, "__module__", ""), getattr(defined, "__name__", "")
        if name and _is_shared(module):
            public = getattr(tl, name, None) is value
            return ["import", tl.__name__ if public else module, name]
        if isinstance(value, enum.EnumMeta):
            members: Mapping[str, Any] = value.__members__
            listed = {key: self.encode(member.value) for key, member in members.items()}
            return ["enum", name, issubclass(value, int), listed]
        if type(value).__name__ in _DECORATORS or isinstance(value, FunctionType):
            return ["function", self._number(value)]
        raise Unavailable(f"the type {type(value).__name__} cannot be passed on to the compiler")

    def _number(self, wrapper: Any) -> int:
        if id(wrapper) not in self._numbers:
            self._numbers[id(wrapper)] = len(self.functions)
            self.functions.append(entry := {})
            entry.update(self._function(wrapper))
        return self._numbers[id(wrapper)]

    def _function(self, wrapper: Any) -> dict[str, Any]:
        function = getattr(wrapper, "fn", wrapper)
        source, chains = _source(wrapper, function)
        scope, enclosed = function.__globals__, {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):
                enclosed[name] = cell.cell_contents
        settings = _settings(wrapper)
        kept = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline", "debug")
        declared = scope.get("__annotations__", {})
        return {
            "name": function.__name__,
            "source": source,
            "decorator": _DECORATORS.get(type(wrapper).__name__),
            "settings": {name: settings[name] for name in kept if settings.get(name)},
            "imports": _triton_imports(function.__code__.co_filename),
            "globals": self._read(scope, {n: c for n, c in chains.items() if n not in enclosed}),
            "constexprs": [name for name in chains if "constexpr" in str(declared.get(name))],
            "enclosed": self._read(enclosed, chains),
            "defaults": self.encode(function.__defaults__),
            "keywords": {n: self.encode(v) for n, v in (function.__kwdefaults__ or {}).items()},
            "annotations": {
                name: self.encode(kind if isinstance(kind, tl.dtype) else _spelled(kind))
                for name, kind in function.__annotations__.items()
            },
        }

    def _read(self, namespace: dict[str, Any], chains: Mapping[str, Any]) -> dict[str, Any]:
        """Of a module that the toolchain lacks, only the attributes that are read."""
        found: dict[str, Any] = {}
        for name in (name for name in chains if name in namespace):
            value = namespace[name]
            if isinstance(value, ModuleType) and not _is_shared(value.__name__):
                found[name] = ["module", self._read(vars(value), chains[name])]
            else:
                found[name] = self.encode(value)
        return found


def _is_shared(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    return package == "triton" or package in sys.stdlib_module_names


def _spelled(annotation: Any) -> str:
    return getattr(annotation, "__name__", str(annotation))


def _sequence(like: Any, items: list[Any]) -> list[Any]:
    if hasattr(like, "_fields"):
        return ["record", dict(zip(like._fields, items, strict=True))]
    return ["tuple" if isinstance(like, tuple) else "list", *items]


def _source(wrapper: Any, function: FunctionType) -> tuple[str, dict[str, Any]]:
    with suppress(OSError, SyntaxError, ValueError):
        if (text := source_of(wrapper)).startswith("def "):
            return text, _names_read(text, function.__code__)
    raise Unavailable(f"the source of {function.__name__} cannot be read")


@cache
def _names_read(source: str, code: CodeType) -> dict[str, Any]:
    """A tree of the outside names, and of their attributes."""
    chains: dict[str, Any] = {}
    for node in ast.walk(ast.parse(source)):
        names = list(_dotted(node))
        if names and names[0] not in code.co_varnames + code.co_cellvars:
            branch = chains
            for name in names:
                branch = branch.setdefault(name, {})
    return chains


def _dotted(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Attribute) and (start := list(_dotted(node.value))):
        yield from (*start, node.attr)


@cache
def _triton_imports(file: str) -> list[str]:
    """What the file always imports from Triton. Without these it would not even load."""
    found = []
    with suppress(SyntaxError):
        for node in ast.parse("".join(linecache.getlines(file))).body:
            if isinstance(node, ast.Import):
                found += [f"import {alias.name}" for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found += [f"from {node.module} import {alias.name}" for alias in node.names]
    return [line for line in found if line.split()[1].partition(".")[0] == "triton"]
