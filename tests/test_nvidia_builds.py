"""Every Triton kernel as a cubin, at the launches that real models make."""

import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from hwbench.plugins.registry import registry
from hwbench_portable.compiler import Compiler, Toolchain
from launches import chip_of, distinct_launches
from support import write

pytestmark = [pytest.mark.sim, pytest.mark.slow, pytest.mark.usefixtures("compiler_checks")]

# The most that one block may ask for.
SHARED_BYTES = {"sm_80": 163 << 10, "sm_90": 227 << 10}
ADAPTER = """
from triton.backends.compiler import GPUTarget

def build(warm_up, target):
    compiled = warm_up(GPUTarget("cuda", int(target[3:]), 32))
    return {"shared_bytes": compiled.metadata.shared, "cubin_bytes": len(compiled.asm["cubin"])}
"""


@pytest.fixture(scope="module")
def toolchain(tmp_path_factory):
    adapter = write(tmp_path_factory.mktemp("nvidia") / "adapter.py", ADAPTER)
    return Toolchain(f"Triton {version('triton')}", Path(sys.executable), adapter, tuple(sys.path))


@pytest.mark.parametrize("target", SHARED_BYTES)
@pytest.mark.parametrize("op", registry().ops)
def test_the_triton_kernels_compile_and_fit(toolchain, op, target):
    found, declined = distinct_launches(chip_of("cuda", target), op, "models")
    assert found and not declined
    compiler = Compiler(target, lambda: toolchain)
    for case, launch in found:
        build = compiler.check(launch)
        assert build["cubin_bytes"] and build["shared_bytes"] <= SHARED_BYTES[target], (case, build)
