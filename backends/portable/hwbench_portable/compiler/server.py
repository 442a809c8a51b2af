"""Runs in the toolchain's Python, which may be 3.9. It imports neither hwbench nor torch.

Each line of standard input is a launch from `description`, and gets a line in answer. The launch
goes through the toolchain's own JIT, so its signature, constants and alignments are a device's.

An adapter defines `build(warm_up, target)`. `warm_up(GPUTarget(...))` gives what the JIT compiled,
and `build` returns the figures of a `Build` as a dict. An OSError or a MemoryError means that the
toolchain failed. Any other exception rejects the kernel, and is quoted. An adapter raises what a
device would, since an autotuner goes by the exception's class.
"""

from __future__ import annotations

import enum
import json
import linecache
import os
import runpy
import sys
import textwrap
from collections import namedtuple
from collections.abc import Callable
from importlib import import_module
from tempfile import TemporaryDirectory
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

_LONGEST_QUOTE = 1000
_CANARY = {
    "arguments": {"x": ["tensor", "float32", True, True]},
    "options": {},
    "functions": [
        {
            "name": "canary",
            "source": "def canary(x):\n    tl.store(x, tl.load(x) + 1)\n",
            "decorator": "jit",
            "globals": {"tl": ["import", "triton.language"]},
            "defaults": None,
            **{key: [] for key in ("imports", "constexprs")},
            **{key: {} for key in ("settings", "enclosed", "keywords", "annotations")},
        }
    ],
}


class Tensor:
    def __init__(self, dtype: str, aligned: bool, small: bool) -> None:
        self.dtype = dtype
        self.data_ptr = lambda: 16 if aligned else 8
        self.ptr_range = lambda: 16 if small else 2**32


class RebuiltLaunch:
    def __init__(self, described: dict[str, Any]) -> None:
        self._entries = described["functions"]
        self._functions: dict[int, Any] = {}
        self._enums: dict[str, Any] = {}
        self._kernel = self._function(0)
        self._keywords = self._each({**described["arguments"], **described["options"]})

    def warm_up(self, target: Any) -> Any:
        driver = SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
        import_module("triton.runtime").driver.set_active(driver)
        return self._kernel.run(grid=(1,), warmup=True, **self._keywords)

    def _each(self, encoded: dict[str, Any]) -> dict[str, Any]:
        return {name: self._value(value) for name, value in encoded.items()}

    def _value(self, encoded: Any) -> Any:
        if not isinstance(encoded, list):
            return encoded
        tl, value = import_module("triton.language"), self._value
        kinds: dict[str, Callable[..., Any]] = {
            "constexpr": lambda inner: tl.constexpr(value(inner)),
            "descriptor": lambda base, block: _descriptor(value(base), block),
            "dtype": lambda name: tl.dtype(name),
            "enum": self._enum,
            "function": self._function,
            "import": _imported,
            "list": lambda *items: list(map(value, items)),
            "member": lambda kind, name: value(kind)[name],
            "module": self._module,
            "pointer": lambda element: tl.pointer_type(value(element)),
            "record": lambda fields: namedtuple("Record", fields)(**self._each(fields)),
            "tensor": Tensor,
            "tuple": lambda *items: tuple(map(value, items)),
        }
        return kinds[encoded[0]](*encoded[1:])

    def _enum(self, name: str, whole: bool, members: dict[str, Any]) -> Any:
        kind: Any = enum.IntEnum if whole else enum.Enum
        return self._enums.setdefault(name, kind(name, self._each(members)))

    def _module(self, attributes: dict[str, Any]) -> ModuleType:
        module = ModuleType("neighbour")
        vars(module).update(self._each(attributes))
        return module

    def _function(self, number: int) -> Any:
        if number in self._functions:
            return self._functions[number]
        entry = self._entries[number]
        for statement in entry["imports"]:
            _require(statement)
        code = _code(f"kernel-{number}.py", entry["source"], list(entry["enclosed"]))
        scope = {"__name__": f"kernel_{number}"}
        cells = {name: CellType() for name in code.co_freevars}
        defaults = self._value(entry["defaults"])
        function: Any = FunctionType(code, scope, entry["name"], defaults, tuple(cells.values()))
        function.__kwdefaults__ = self._each(entry["keywords"])
        function.__annotations__ = self._each(entry["annotations"])
        if entry["decorator"]:
            function = _imported("triton", entry["decorator"])(function, **entry["settings"])
        # Only now what it reads, which may lead back to it.
        self._functions[number] = function
        declared = dict.fromkeys(entry["constexprs"], "constexpr")
        function.__globals__.update(self._each(entry["globals"]), __annotations__=declared)
        for name, cell in cells.items():
            cell.cell_contents = self._value(entry["enclosed"][name])
        return function


def _code(file: str, source: str, enclosed: list[str]) -> CodeType:
    """As if defined in a function with these variables, in a file that Triton can read."""
    text = f"def outer({', '.join(enclosed)}):\n{textwrap.indent(source, '    ')}"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    code = compile(text, file, "exec")
    for _ in range(2):
        code = [inner for inner in code.co_consts if isinstance(inner, CodeType)][-1]
    return code


def _imported(module: str, name: str | None = None) -> Any:
    return getattr(import_module(module), name) if name else import_module(module)


def _require(statement: str) -> None:
    try:
        exec(statement, {})
    except ImportError as error:
        # A part of Triton may want torch, which a machine with the device has.
        if (error.name or "").startswith("triton"):
            raise ImportError(f"`{statement}` fails: {str(error).partition(' (/')[0]}") from None


def _descriptor(base: Tensor, block: list[int]) -> Any:
    kind = _imported("triton.tools.tensor_descriptor", "TensorDescriptor")
    # Its constructor wants a real tensor.
    descriptor = object.__new__(kind)
    vars(descriptor).update(base=base, shape=block, strides=block, block_shape=block)
    return descriptor


def _quote(error: BaseException) -> str:
    """Triton wraps an error once for each call that led to it. The innermost line is the one."""
    where = ""
    while hasattr(error, "node"):
        source, line = getattr(error, "src", None), getattr(error.node, "lineno", None)
        if source and line:
            lines = source.split("\n")
            where = f" at `{lines[line - 1].strip()}` in {lines[0][4:].partition('(')[0]}"
        if error.__cause__ is None:
            return f"{getattr(error, 'error_message', None) or type(error).__name__}{where}"
        error = error.__cause__
    named = "" if type(error) is RuntimeError else f"{type(error).__name__}: "
    return f"{named}{str(error)[:_LONGEST_QUOTE]}{where}"


def _answer(build: Callable[..., Any], request: dict[str, Any]) -> dict[str, Any]:
    try:
        with TemporaryDirectory() as folder:
            os.environ["TRITON_CACHE_DIR"] = folder
            launch = RebuiltLaunch(request if "functions" in request else _CANARY)
            return {"accepted": build(launch.warm_up, request["target"])}
    except (OSError, MemoryError) as error:
        return {"undecided": _quote(error)}
    except _caught_by_autotuner() as error:
        return {"rejected": _quote(error.__cause__ or error), "unfit": True}
    except Exception as error:
        return {"rejected": _quote(error)}


def _caught_by_autotuner() -> tuple[type[Exception], ...]:
    """As in `Autotuner._bench`. Only triton-ascend has the last."""
    names = ("OutOfResources", "PTXASError", "CompileTimeAssertionFailure", "MLIRCompilationError")
    homes = [vars(import_module(f"triton.{part}.errors")) for part in ("runtime", "compiler")]
    return tuple(home[name] for home in homes for name in names if name in home)


def _without_torch(name: str, *_: Any) -> None:
    # Triton would load it only to ask whether an argument is a tensor.
    if name == "torch":
        raise ModuleNotFoundError("the compiler runs without torch", name=name)


def _serve(adapter: str, *path: str) -> None:
    # Compilers print, and that must not reach the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.path += path
    sys.meta_path.insert(0, SimpleNamespace(find_spec=_without_torch))
    build = runpy.run_path(adapter)["build"]
    for line in sys.stdin:
        print(json.dumps(_answer(build, json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
