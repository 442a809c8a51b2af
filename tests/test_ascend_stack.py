"""Each way in which an Ascend installation goes wrong is named, and costs only what needs it."""

import sys
from types import SimpleNamespace

import pytest
import torch

import hwbench
from hwbench.cli.doctor import findings
from hwbench.plugins.registry import registry
from hwbench_npu import stack
from hwbench_portable.quant_formats import FORMATS
from hwbench_portable.torch_kernels.quantised import dequantize
from npu_stand_in import Shifts
from support import ggml_blocks, write

SOUND = {"torch": "2.7.1+cpu", "torch_npu": "2.7.1.post4", "triton-ascend": "3.2.0"}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets what is installed, and gives the rows of `doctor`. No torch_npu here loads."""
    write(tmp_path / "torch_npu.py", "raise ImportError('libhccl.so: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    backend = registry().backend("npu")
    monkeypatch.setattr(backend, "targets", ())

    def rows(cuda=None, python=(3, 11), pybind11=True, **changes):
        versions = SOUND | changes
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(versions["torch"]))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(stack, "installed", versions.get)
        monkeypatch.setattr(stack, "sys", SimpleNamespace(version_info=python))
        module = SimpleNamespace(__spec__="found") if pybind11 else None
        monkeypatch.setitem(sys.modules, "pybind11", module)
        return {part: (works, detail) for part, works, detail in findings(backend)}

    return rows


@pytest.mark.parametrize(
    ("state", "part", "advice"),
    [
        ({}, "device", "(libhccl.so: cannot open): install CANN"),
        ({"cuda": "12.6", "torch": "2.7.1"}, "device", "install the CPU build of torch 2.7.1"),
        ({"torch": "2.9.0+cpu"}, "device", "built for torch 2.7.1, and this is torch 2.9.0+cpu"),
        ({"pybind11": False}, "triton-ascend", "needs pybind11"),
        ({"triton": "3.3.1"}, "triton-ascend", "uninstall both"),
        ({"triton-ascend": None}, "triton-ascend", "is not installed"),
        ({"triton-ascend": None, "python": (3, 12)}, "triton-ascend", "no wheel for Python 3.12"),
        ({"torch": "2.14.0+cpu", "torch_npu": "2.14.0"}, "triton-ascend", "need C++20"),
    ],
)
def test_doctor_names_each_bad_state(machine, state, part, advice):
    works, detail = machine(**state)[part]
    assert not works and advice in detail
    assert ("CANN" in detail) == (not state)


def test_cann_is_not_advised_where_it_is_installed(machine, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", "/usr/local/Ascend")
    rows = machine(torch="2.13.0+cpu", torch_npu="2.13.0")
    assert rows["device"][1].endswith("check that it is the release for your CANN")
    assert rows["triton-ascend"] == (True, "3.2.0")


def test_a_kernel_that_declines_an_op_is_no_finding():
    rows = list(findings(registry().backend("cpu")))
    assert all(works for _, works, _ in rows), rows
    assert ("kernels", True, "torch, torch-compile") in rows


def test_a_triton_that_does_not_import_is_quoted(monkeypatch, tmp_path):
    write(tmp_path / "triton.py", "import no_pybind11")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    with pytest.raises(hwbench.Unavailable, match="does not load: No module named 'no_pybind11'"):
        registry().backend("npu").simulate("Ascend910B3")


@pytest.mark.parametrize("format", FORMATS)
def test_the_torch_decoders_need_no_more_of_a_shift_than_ascend_gives(format):
    blocks, values = ggml_blocks(format)
    with Shifts():
        decoded = dequantize(blocks, format)
    torch.testing.assert_close(decoded, values.view_as(decoded))
