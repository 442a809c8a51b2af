"""Builds HIP source for this processor, against grid.cpp and the files that it includes."""

import ctypes
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from hwbench import Unavailable, UsageError
from hwbench_portable.compiler import cached_build
from hwbench_rocm.programs import Argument, HipProgram
from hwbench_rocm.simulator.compilers import INCLUDE, SHIM, CxxCompiler, CxxError, candidates
from hwbench_rocm.simulator.records import IndexCheck
from hwbench_rocm.simulator.variables import linker_script, variables_of
from hwbench_rocm.targets import Target

_MOST_ARGUMENTS = 256
_COMMON = (
    *("-std=gnu++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-w"),
    *("-fno-strict-aliasing", "-ffp-contract=off", "-ffunction-sections", "-fdata-sections"),
    # An offset that overflows wraps, and is not quietly widened.
    "-fno-strict-overflow",
    # A fortified longjmp refuses to change stacks, and a shadow stack would too.
    *("-U_FORTIFY_SOURCE", "-fno-stack-protector", "-fcf-protection=none"),
)
# So that a return address gives the line of the access.
_LINES = ("-gdwarf-4", "-g1", "-fno-optimize-sibling-calls")
# Each makes the compiler call memory.cpp at every load and store, and at an index that is out of
# bounds. No sanitizer's library is linked.
_CLANG_WATCHING = (
    *(
        "-fsanitize=kernel-address,array-bounds,object-size",
        "-fno-sanitize-address-use-after-scope",
    ),
    *("-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops", "-fno-discard-value-names"),
    *("-mllvm", "-asan-instrumentation-with-call-threshold=0", "-mllvm", "-asan-opt=0"),
    *("-mllvm", "-asan-stack=1", "-mllvm", "-asan-force-dynamic-shadow"),
    *("-mllvm", "-asan-globals=0", "-mllvm", "-asan-kernel-mem-intrinsic-prefix"),
    # So that a pointer is seen together with the array that it came from.
    *("-mllvm", "-inline-threshold=100000"),
    # These would give two lines' accesses one return address.
    *("-mllvm", "-enable-tail-merge=false", "-mllvm", "-simplifycfg-sink-common=false"),
    *("-mllvm", "-simplifycfg-hoist-common=false"),
    # It assumes that no array is overrun, and deletes the code that would.
    *("-mllvm", "-enable-constraint-elimination=false"),
)
# It follows a pointer to its array by any offset. Before clang 20 it could only trap.
_CLANG_BOUNDS = tuple(
    f"-f{how}=local-bounds" for how in ("sanitize", "no-sanitize-trap", "sanitize-recover")
)
# Only this pass tells volatile accesses apart. It doubles the calls, so other kernels go without.
_CLANG_VOLATILE = (
    *("-Xclang", "-fsanitize=thread", "-mllvm", "-tsan-distinguish-volatile"),
    *("-mllvm", "-tsan-instrument-func-entry-exit=0", "-mllvm", "-tsan-instrument-atomics=0"),
    *("-mllvm", "-tsan-instrument-memintrinsics=0", "-mllvm", "-tsan-instrument-read-before-write"),
)
_GCC_WATCHING = (
    "-fsanitize=thread,bounds-strict,object-size",
    "--param=tsan-instrument-func-entry-exit=0",
    "--param=tsan-distinguish-volatile=1",
    "-fno-tree-vectorize",
    "-fno-tree-loop-distribute-patterns",
    *("-fno-crossjumping", "-fno-tree-tail-merge", "-fno-partial-inlining"),
)
_LINKING = ("-shared", "-lm", "-Wl,--gc-sections,--no-undefined")
_DYNAMIC_LDS = re.compile(
    rb"extern\s+(volatile\s+)?__attribute__\(\(used, aligned\(\d+\)\)\) thread_local\s+"
    rb"(?:alignas\(\d+\)|__attribute__\(\(\w+\(\d+\)\)\))?"
    rb"([^;\[\]]+?)\s+(\w+)\s*\[\s*\]\s*;"
)
# The compiler would drop an unrolled access that lies past a local array, unseen, and cannot
# follow a pointer into a function that it has not inlined.
_TUNING = re.compile(rb"^[ \t]*#pragma unroll.*|__attribute__\(\(noinline\)\)", re.MULTILINE)
_LINE_MARKER = re.compile(rb'# (\d+) "(.*)"([ \d]*)$', re.MULTILINE)
# Ends with a unary & and the start of its operand.
_ADDRESS_OF = re.compile(rb"(?:^|[^\w\s&)\]]|return)\s*&\s*[\w.:>\[\]-]*$")
_ENTRY_POINTS = """
# 1 "{folder}/entry points"
extern "C" __attribute__((flatten)) void hwbench_kernel() {{ simulated::call({entry}); }}
extern "C" __attribute__((visibility("default"))) void hwbench_describe(char* text) {{
  simulated::describe({entry}, text);
}}
"""
_KINDS = {"p": "a pointer", "i": "an integer", "f": "a float", "?": "a struct"}


class Host:
    """A compiler that can build the simulator."""

    def __init__(self, compiler: CxxCompiler) -> None:
        self.compiler, folder = compiler, Path(__file__).parent
        sources = [*sorted(folder.glob("*.cpp")), folder / "launch.h", INCLUDE / "lanes.h"]
        key = (compiler, _COMMON, [path.read_bytes() for path in sources])
        self._runtime = cached_build(
            "hip",
            key,
            ".o",
            lambda out: compiler.run(*_COMMON, "-c", folder / "grid.cpp", "-o", out),
        )

    def preprocessed(self, program: HipProgram, target: Target) -> bytes:
        chip = (f"-D__{target.name}__", f"-D__{target.family.upper()}__")
        options = (*program.options(), *_COMMON, *chip, *SHIM)
        text = self.compiler.run("-xc++", *options, "-E", program.path)
        text = _DYNAMIC_LDS.sub(rb"\1\2* const \3 = (\2*)simulated::dynamic_lds;", text)
        entry_points = _ENTRY_POINTS.format(entry=program.entry, folder=INCLUDE)
        return _TUNING.sub(b"", text) + entry_points.encode()

    def library(self, text: bytes) -> Path:
        compiler = self.compiler
        flags = (*_COMMON, *_LINES, *(_CLANG_WATCHING if compiler.is_clang else _GCC_WATCHING))
        if compiler.is_clang and compiler.release >= 20:
            flags += _CLANG_BOUNDS
        if compiler.is_clang and _says_volatile(text):
            flags += _CLANG_VOLATILE

        def build(out: Path) -> None:
            code = out.with_suffix(".o")
            compiler.run("-xc++", *flags, "-c", "-", "-o", code, source=text)
            script = out.with_suffix(".ld")
            placing = ("-Xlinker", f"-T{script}") if script.write_text(linker_script(code)) else ()
            compiler.run(code, self._runtime, *_LINKING, *placing, "-o", out)

        return cached_build("hip", (self._runtime.name, flags, _LINKING, text), ".so", build)


def _says_volatile(text: bytes) -> bool:
    """Outside the system's headers, whose markers have the flag 3, and the simulator's."""
    parts = _LINE_MARKER.split(text)
    return any(
        b"volatile" in code and b"3" not in flags and not file.startswith(bytes(INCLUDE))
        for file, flags, code in zip(parts[2::4], parts[3::4], parts[4::4], strict=True)
    )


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
        self._entry, self.lanes = program.entry, target.lanes
        self._text = require_host().preprocessed(program, target)
        self.path = require_host().library(self._text)
        self.library = ctypes.CDLL(str(self.path))
        self.variables = [v for v in variables_of(self.path) if v.in_lds or v.is_set_apart]
        for variable in self.variables:
            declare = "hwbench_declare_lds" if variable.in_lds else "hwbench_declare_variable"
            self.library[declare](ctypes.c_uint64(variable.offset), ctypes.c_uint64(variable.size))
        described = ctypes.create_string_buffer(1 << 16)
        self.library.hwbench_describe(described)
        self._parameters = re.findall("..", described.value.decode())

    def only_takes_an_address(self, check: IndexCheck) -> bool:
        """As `&tile[i]` or `tile + i` does, which a thread may work out and then not use."""
        file, number, column = b"", 0, check.column - 1
        for line in self._text.splitlines():
            if marker := _LINE_MARKER.match(line):
                number, file = int(marker[1]), marker[2]
                continue
            here = number == check.line and os.path.basename(file) == os.path.basename(check.file)  # noqa: PTH119
            if here and (
                line[column:].startswith((b"+", b"-")) or _ADDRESS_OF.search(line[:column])
            ):
                return True
            number += 1
        return False

    def require_fitting(self, arguments: Sequence[Argument]) -> None:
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
