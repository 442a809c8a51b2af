"""Drives triton-ascend without CANN, in the toolchain's Python. It relies on the pinned releases.

The vendor's own stages run, so launch options reach bishengir-compile as they do on a device. The
very last step, hivmc, is not in the wheels, so no binary comes out.
"""

from __future__ import annotations

import math
import re
import signal
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ascendnpuir
import triton.compiler
from triton._C.libtriton import ir
from triton.backends.ascend import compiler as ascend
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import MLIRCompilationError

_BISHENGIR = str(Path(ascendnpuir.__file__).with_name("bin") / "bishengir-compile")
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
_COMPLAINT = re.compile(r"(?<=error: ).*|Assertion .*|LLVM ERROR.*")
# By this pass each buffer has its addresses: two if it is double-buffered.
_SHOW_PLAN = "--bishengir-print-ir-after=hivm-inject-sync"
_IN_UB = re.compile(r"pointer_cast\((.*?)\).* : memref<(.*?), .*address_space<ub>>")


def build(warm_up: Callable[[Any], Any], target: str) -> dict[str, int]:
    # Each of these would ask CANN.
    ascend.NPUUtils = lambda: SimpleNamespace(get_arch=lambda: target)
    ascend._get_npucompiler_path = lambda: _BISHENGIR
    ascend._check_bishengir_api_change = lambda: True
    ascend._check_bishengir_is_regbased = lambda: False
    figures: dict[str, int] = {}
    ascend.subprocess = SimpleNamespace(run=partial(_run, figures))
    triton.compiler.compile = _compile
    warm_up(GPUTarget("npu", target, 0))
    return figures


def _compile(source: Any, target: Any, options: dict[str, Any]) -> None:
    backend = ascend.AscendBackend(target)
    parsed, context, stages = backend.parse_options(options), ir.context(), dict[str, Any]()
    context.disable_multithreading()
    ir.load_dialects(context)
    backend.add_stages(stages, parsed)
    module = source.make_ir(parsed, backend.get_codegen_implementation(), {}, context)
    metadata = {"hash": "check", "target": target, **vars(parsed)}
    for name, stage in stages.items():
        try:
            module = stage(module, metadata)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise MLIRCompilationError(name, str(error)) from error


def _run(
    figures: dict[str, int], command: list[str], **_: Any
) -> subprocess.CompletedProcess[bytes]:
    options = ["--mlir-disable-threading", *[_SHOW_PLAN] * (command[0] == _BISHENGIR)]
    done = subprocess.run([*command, *options], capture_output=True)
    tool, code = Path(command[0]).name, done.returncode
    said = _complaints(done.stderr.decode(errors="replace"))
    if -code in _CRASHES:
        raise RuntimeError(f"{tool} crashed with {signal.Signals(-code).name}: {said}")
    if code < 0:
        raise OSError(f"{tool} was killed by signal {-code}")
    if code:
        raise RuntimeError(f"{tool}: {said}")
    if command[0] == _BISHENGIR:
        Path(command[-1] + ".o").touch()
        figures.update(_unified_buffer((done.stdout + done.stderr).decode(errors="replace")))
    return done


def _unified_buffer(plan: str) -> dict[str, int]:
    """Where its last buffer ends. Nothing, if an address or a size is not a constant."""
    ends = [0]
    for addresses, memory in _IN_UB.findall(plan):
        starts = re.findall(r"%c(\d+)_i64", addresses)
        shape = re.fullmatch(r"((?:\d+x)*)[a-z]+(\d+)", memory)
        if not shape or len(starts) != addresses.count("%"):
            return {}
        bits = math.prod(map(int, shape[1].split("x")[:-1])) * int(shape[2])
        ends.append(max(map(int, starts)) + math.ceil(bits / 8))
    return {"shared_bytes": max(ends)} if "IR Dump" in plan else {}


def _complaints(log: str) -> str:
    """The lines that say what is wrong, without their places in the intermediate code."""
    before_stack = log.partition("PLEASE submit a bug report")[0]
    lines = [line for line in before_stack.splitlines() if "hivmc" not in line]
    errors = [found[0] for line in lines if (found := _COMPLAINT.search(line))] or lines[-3:]
    causes = [error for error in errors if not re.match("Failed to run .* pipeline", error)]
    return "; ".join(list(dict.fromkeys(causes or errors))[:2]) or "it gave no reason"
