"""Compiles HIP for the real chip with clang, and reads what a code object uses."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from hwbench_rocm.programs import Program
from hwbench_rocm.simulator.compilers import INCLUDE, Compiler, Rejected, candidates, kept
from hwbench_rocm.targets import Target

_FIGURES = {
    "registers": "vgpr_count",
    "scalar_registers": "sgpr_count",
    "shared_bytes": "group_segment_fixed_size",
    "spills": "vgpr_spill_count",
    "most_threads": "max_flat_workgroup_size",
}
_HIP = ("-xhip", "--offload-device-only", "--no-gpu-bundle-output", "-nogpulib", "-nogpuinc", "-O3")
_SHIM = (f"-I{INCLUDE}", "-include", "hip/hip_runtime.h")


def figures(assembly: str, entry: str) -> dict[str, Any]:
    """From the metadata that ends a code object's assembly, and from the kernel's instructions."""
    metadata = assembly.partition(".amdgpu_metadata")[2].partition(".end_amdgpu_metadata")[0]
    kernels = {k[".name"]: k for k in yaml.safe_load(metadata.rstrip())["amdhsa.kernels"]}
    plain = entry.partition("<")[0].rpartition("::")[2]
    mangled = (symbol for symbol in kernels if f"{len(plain)}{plain}" in symbol)
    if (symbol := entry if entry in kernels else next(mangled, None)) is None:
        raise Rejected(f"{entry} is not a __global__ function")
    found = {name: kernels[symbol][f".{key}"] for name, key in _FIGURES.items()}
    # An array that did not fit in registers lies in the same scratch memory, and costs the same.
    found["spills"] = max(found["spills"], kernels[symbol][".private_segment_fixed_size"] // 4)
    body = assembly.partition(f"\n{symbol}:")[2].partition(".Lfunc_end")[0]
    return {**found, "matrix_instructions": len(re.findall(r"\n\s+v_(?:wmma|mfma)", body))}


@cache
def cross_compiler(target: Target) -> Compiler | None:
    """The first clang that can build and link for this chip."""
    for compiler in candidates():
        with suppress(Rejected):
            _assembly(compiler, b"__attribute__((global)) void probe() {}", target)
            return compiler
    return None


def compile_for_chip(compiler: Compiler, program: Program, target: Target) -> dict[str, Any]:
    chip = f"--offload-arch={target.name}"
    text = compiler.run(*_HIP, chip, *program.options(), *_SHIM, "-E", program.path)
    # Naming a template's instance makes the compiler build it.
    text += f"\nauto* hwbench_entry = &{program.entry};\n".encode()
    return figures(_assembly(compiler, text, target), program.entry)


def _assembly(compiler: Compiler, source: bytes, target: Target) -> str:
    def build(out: Path) -> None:
        chip = f"--offload-arch={target.name}"
        compiler.run(*_HIP, chip, "-std=c++17", "-w", "-S", "-", "-o", out, source=source)
        # Assembling and linking it is what shows that it is a whole code object.
        linked = out.with_suffix(".hsaco")
        compiler.run("--target=amdgcn-amd-amdhsa", f"-mcpu={target.name}", out, "-o", linked)

    return kept((compiler, target, _HIP, source), ".s", build).read_text()
