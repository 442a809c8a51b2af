"""What is simulated and compiled is the kernel that was imported, as on a device."""

import runpy

import pytest
import torch

from simulating import simulated
from support import write

pytest.importorskip("triton")
from hwbench_portable.compiler.description import describe

pytestmark = pytest.mark.sim

SOURCE = """
import triton, triton.language as tl

@triton.jit
def value():
    return {0}

@triton.jit
def kernel(out):
    tl.store(out, value() + {0})
"""


@pytest.mark.parametrize("edited", [SOURCE.format(200), "\n\n\n" + SOURCE.format(1), ""])
def test_an_edit_to_the_file_after_its_import_changes_nothing(tmp_path, edited):
    kernel = runpy.run_path(str(write(tmp_path / "k.py", SOURCE.format(1))))["kernel"]
    write(tmp_path / "k.py", edited)
    with simulated():
        kernel[(1,)](out := torch.zeros(1))
    assert out.item() == 2
    assert [one["source"] for one in describe(kernel, {"out": out}, {})["functions"]] == [
        "def kernel(out):\n    tl.store(out, value() + 1)\n",
        "def value():\n    return 1\n",
    ]
