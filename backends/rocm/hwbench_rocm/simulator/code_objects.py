"""Compiles HIP and Triton kernels for the real chip."""

import inspect
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from hwbench import Unavailable
from hwbench_portable.compiler import Toolchain, cached_build, require_checks_on
from hwbench_rocm.programs import HipProgram
from hwbench_rocm.simulator.assembly import figures
from hwbench_rocm.simulator.compilers import SHIM, CxxCompiler, CxxError, candidates
from hwbench_rocm.targets import Target

_HIP = ("-xhip", "--offload-device-only", "--no-gpu-bundle-output", "-nogpulib", "-nogpuinc", "-O3")


def triton_toolchain() -> Toolchain:
    """Any build of Triton has AMD's back end and linker in it."""
    adapter = Path(__file__).with_name("triton_adapter.py")
    helpers = (Path(inspect.getfile(figures)), Path(inspect.getfile(Target)))
    return Toolchain.installed(adapter, *helpers)


@cache
def cross_compiler(target: Target) -> CxxCompiler | None:
    """The first clang that can build and link for this chip."""
    for compiler in candidates():
        with suppress(CxxError):
            _assembly(compiler, b"__attribute__((global)) void probe() {}", target)
            return compiler
    return None


def require_cross_compiler(target: Target) -> CxxCompiler:
    require_checks_on()
    if compiler := cross_compiler(target):
        return compiler
    raise Unavailable(f"no clang builds HIP for {target.name}: install clang and lld, 20 or later")


def compile_for_chip(program: HipProgram, target: Target) -> dict[str, Any]:
    """The entry for `Observation.builds`, and `most_threads`."""
    compiler = require_cross_compiler(target)
    chip = f"--offload-arch={target.name}"
    text = compiler.run(*_HIP, chip, *program.options(), *SHIM, "-E", program.path)
    # Naming a template's instance makes the compiler build it.
    text += f"\nauto* hwbench_entry = &{program.entry};\n".encode()
    if found := figures(_assembly(compiler, text, target), program.entry):
        return {"function": program.entry, "compiler": compiler.name, **found}
    raise CxxError(f"{program.entry} is not a __global__ function")


def _assembly(compiler: CxxCompiler, source: bytes, target: Target) -> str:
    def build(out: Path) -> None:
        chip = f"--offload-arch={target.name}"
        compiler.run(*_HIP, chip, "-std=c++17", "-w", "-S", "-", "-o", out, source=source)
        # Assembling and linking it is what shows that it is a whole code object.
        linked = out.with_suffix(".hsaco")
        compiler.run("--target=amdgcn-amd-amdhsa", f"-mcpu={target.name}", out, "-o", linked)

    return cached_build("hip", (compiler, target, _HIP, source), ".s", build).read_text()
