"""Builds HIP source for this processor, against lanes.cpp, and runs it."""

import ctypes
import re
from collections.abc import Sequence
from ctypes import c_uint64
from functools import cache
from pathlib import Path

import numpy as np

from hwbench import Unavailable, UsageError
from hwbench_rocm.programs import Argument, HipProgram, Sides, packed
from hwbench_rocm.simulator.compilers import INCLUDE, SHIM, CxxCompiler, CxxError, candidates, kept
from hwbench_rocm.targets import Target

FINISHED, LOADED_OUTSIDE, STORED_OUTSIDE, FAILED, UNSUPPORTED = range(5)
_MOST_ARGUMENTS = 256
_COMMON = (
    *("-std=gnu++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-w"),
    *("-fno-strict-aliasing", "-ffp-contract=off", "-ffunction-sections", "-fdata-sections"),
    # A fortified longjmp refuses to change stacks, and a shadow stack would too.
    *("-U_FORTIFY_SOURCE", "-fno-stack-protector", "-fcf-protection=none"),
)
# Each makes the compiler call memory.cpp at every load and store. No sanitizer's library is linked.
_CLANG_WATCHING = (
    *("-fsanitize=kernel-address", "-fno-vectorize", "-fno-slp-vectorize"),
    *("-mllvm", "-asan-instrumentation-with-call-threshold=0", "-mllvm", "-asan-opt=0"),
    *("-mllvm", "-asan-stack=0", "-mllvm", "-asan-globals=0"),
    *("-mllvm", "-asan-kernel-mem-intrinsic-prefix"),
)
_GCC_WATCHING = (
    "-fsanitize=thread",
    "--param=tsan-instrument-func-entry-exit=0",
    "-fno-tree-vectorize",
    "-fno-tree-loop-distribute-patterns",
)
_LINKING = ("-shared", "-lm", "-Wl,--gc-sections,--no-undefined")
_DYNAMIC_LDS = re.compile(
    rb"extern\s+(volatile\s+)?thread_local\s+(?:alignas\(\d+\)|__attribute__\(\(\w+\(\d+\)\)\))?"
    rb"([^;\[\]]+?)\s+(\w+)\s*\[\s*\]\s*;"
)
_ENTRY_POINTS = """
extern "C" void hwbench_kernel() {{ simulated::call({entry}); }}
extern "C" __attribute__((visibility("default"))) void hwbench_describe(char* text) {{
  simulated::describe({entry}, text);
}}
"""
_KINDS = {"p": "a pointer", "i": "an integer", "f": "a float", "?": "a struct"}


class Extent(ctypes.Structure):
    _fields_ = tuple((name, c_uint64) for name in ("start", "end", "stored"))


class HostLaunch(ctypes.Structure):
    """As in launch.h."""

    _fields_ = (
        *((name, c_uint64 * 3) for name in ("grid", "block")),
        *((name, c_uint64) for name in ("lanes", "dynamic_bytes")),
        ("arguments", ctypes.c_char_p),
        ("argument_count", c_uint64),
        ("tensors", ctypes.POINTER(Extent)),
        *((name, c_uint64) for name in ("tensor_count", "bytes_loaded", "bytes_stored")),
        *((name, c_uint64) for name in ("outcome", "address", "address_bytes")),
        ("failed_block", c_uint64 * 3),
        ("message", ctypes.c_char * 512),
    )


class Host:
    """A compiler that can build the simulator."""

    def __init__(self, compiler: CxxCompiler) -> None:
        self.compiler, folder = compiler, Path(__file__).parent
        sources = [folder / "lanes.cpp", folder / "memory.cpp"]
        headers = [folder / "launch.h", INCLUDE / "lanes.h"]
        key = (compiler, _COMMON, [path.read_bytes() for path in sources + headers])
        self._runtime = kept(
            key, ".o", lambda out: compiler.run(*_COMMON, "-r", "-nostdlib", *sources, "-o", out)
        )

    def library(self, program: HipProgram, target: Target) -> Path:
        compiler = self.compiler
        chip = (f"-D__{target.name}__", f"-D__{target.family.upper()}__")
        text = compiler.run("-xc++", *program.options(), *_COMMON, *chip, *SHIM, "-E", program.path)
        text = _DYNAMIC_LDS.sub(rb"\1\2* const \3 = (\2*)simulated::dynamic_lds;", text)
        text += _ENTRY_POINTS.format(entry=program.entry).encode()
        flags = (*_COMMON, *(_CLANG_WATCHING if compiler.is_clang else _GCC_WATCHING))

        def build(out: Path) -> None:
            code = out.with_suffix(".o")
            compiler.run("-xc++", *flags, "-c", "-", "-o", code, source=text)
            compiler.run(code, self._runtime, *_LINKING, "-o", out)

        return kept((self._runtime.name, flags, _LINKING, text), ".so", build)


@cache
def host() -> Host | str:
    """Or why there is none."""
    cause = "none was found"
    for compiler in candidates("g++"):
        try:
            return Host(compiler)
        except CxxError as error:
            cause = str(error)
    return cause


def require_host() -> Host:
    if isinstance(found := host(), str):
        raise Unavailable(
            f"simulating HIP needs clang 15 or g++ 13, or later, and {found}: install one"
        )
    return found


class HostKernel:
    def __init__(self, program: HipProgram, target: Target) -> None:
        self._entry, self._lanes = program.entry, target.lanes
        self._library = ctypes.CDLL(str(require_host().library(program, target)))
        described = ctypes.create_string_buffer(1 << 16)
        self._library.hwbench_describe(described)
        self._parameters = re.findall("..", described.value.decode())

    def run(
        self,
        grid: Sides,
        block: Sides,
        arguments: Sequence[Argument],
        lds: int,
        extents: Sequence[tuple[int, int]],
    ) -> HostLaunch:
        self._require_fitting(arguments)
        launch = HostLaunch(grid, block, self._lanes, lds)
        launch.arguments = b"".join(packed(argument).ljust(8, b"\0") for argument in arguments)
        launch.tensors = (Extent * len(extents))(*(Extent(*ends) for ends in extents))
        launch.argument_count, launch.tensor_count = len(arguments), len(extents)
        self._library.hwbench_run(ctypes.byref(launch))
        return launch

    def _require_fitting(self, arguments: Sequence[Argument]) -> None:
        """A device would take the bytes for whatever the kernel declares."""
        if len(arguments) != len(self._parameters) or len(arguments) > _MOST_ARGUMENTS:
            raise UsageError(
                f"{self._entry} takes {len(self._parameters)} arguments, and was given "
                f"{len(arguments)} (the most is {_MOST_ARGUMENTS})"
            )
        for position, (argument, wanted) in enumerate(
            zip(arguments, self._parameters, strict=True)
        ):
            given = "p8"
            if isinstance(argument, np.generic):
                given = f"{'f' if argument.dtype.kind == 'f' else 'i'}{argument.itemsize}"
            if given != wanted:
                raise UsageError(
                    f"argument {position + 1} of {self._entry} is {_spelt(wanted)}, "
                    f"and was given {_spelt(given)}"
                )


def _spelt(parameter: str) -> str:
    kind, size = parameter[0], parameter[1]
    return _KINDS[kind] + (f" of {8 * int(size)} bits" if kind in "if" else "")
