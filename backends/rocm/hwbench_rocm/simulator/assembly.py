"""Reads what a kernel uses from the assembly of its code object."""

import re

import yaml

_FIGURES = {
    "registers": "vgpr_count",
    "scalar_registers": "sgpr_count",
    "shared_bytes": "group_segment_fixed_size",
    "spills": "vgpr_spill_count",
    "scratch_bytes": "private_segment_fixed_size",
    "most_threads": "max_flat_workgroup_size",
}


def figures(assembly: str, entry: str) -> dict[str, int]:
    """Empty if no kernel has that name."""
    metadata = assembly.partition(".amdgpu_metadata")[2].partition(".end_amdgpu_metadata")[0]
    # Everything as text: a kernel may be called `on` or `inf`.
    kernels = {
        k[".name"]: k for k in yaml.load(metadata.rstrip(), yaml.BaseLoader)["amdhsa.kernels"]
    }
    plain = entry.partition("<")[0].rpartition("::")[2]
    mangled = (symbol for symbol in kernels if f"{len(plain)}{plain}" in symbol)
    if (symbol := entry if entry in kernels else next(mangled, None)) is None:
        return {}
    found = {name: int(kernels[symbol][f".{key}"]) for name, key in _FIGURES.items()}
    # An array that did not fit in registers lies in the same scratch memory, and costs the same.
    found["spills"] = max(found["spills"], found.pop("scratch_bytes") // 4)
    body = assembly.partition(f"\n{symbol}:")[2].partition(".Lfunc_end")[0]
    return {**found, "matrix_instructions": len(re.findall(r"\n\s+v_(?:wmma|mfma)", body))}
