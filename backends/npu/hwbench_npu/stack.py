"""Says what is wrong with an installation of torch, torch_npu and triton-ascend."""

import os
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec


def why_no_npu() -> str | None:
    if find_spec("torch_npu") is None:
        return "torch_npu is not installed: install CANN, torch's CPU build and their torch_npu"
    try:
        torch_npu = import_module("torch_npu")
    except Exception as error:
        return _why_it_does_not_load(" ".join(str(error).split()))
    if not torch_npu.npu.is_available():
        return "torch_npu finds no NPU: check the driver with npu-smi info"
    return None


def _why_it_does_not_load(cause: str) -> str:
    import torch

    ours, theirs = _release(torch.__version__), _release(installed("torch_npu") or "")
    wanted = theirs or ours
    if torch.version.cuda or torch.version.hip:
        return (
            f"torch {torch.__version__} is a {'ROCm' if torch.version.hip else 'CUDA'} build, and "
            f"torch_npu loads beside no other accelerator: install the CPU build of torch {wanted}"
        )
    if theirs and theirs != ours:
        return (
            f"torch_npu {installed('torch_npu')} is built for torch {wanted}, and this is torch "
            f"{torch.__version__}: install the same release of both"
        )
    if not os.environ.get("ASCEND_HOME_PATH"):
        return f"torch_npu does not load ({cause}): install CANN and source its set_env.sh"
    return f"torch_npu does not load ({cause}): check that it is the release for your CANN"


def why_no_triton() -> str | None:
    """What would keep a Triton kernel from the NPU, as far as that shows without one."""
    import torch

    if (release := installed("triton-ascend")) is None:
        if sys.version_info >= (3, 12):
            python = "{}.{}".format(*sys.version_info)
            return f"triton-ascend 3.2.0 has no wheel for Python {python}: use Python 3.11"
        return "triton-ascend is not installed: install hwbench-kernels[npu]"
    if release != "3.2.0":
        return None
    if installed("triton"):
        return (
            "triton and triton-ascend have overwritten each other's files: "
            "uninstall both, then install hwbench-kernels[npu]"
        )
    if find_spec("pybind11") is None:
        return "triton-ascend needs pybind11, and does not declare it: install hwbench-kernels[npu]"
    if torch.__version__ >= "2.14":
        return (
            f"the headers of torch {torch.__version__} need C++20, and triton-ascend 3.2.0 builds "
            "its launchers as C++17: use torch and torch_npu 2.13 or earlier"
        )
    return None


def triton_findings() -> Iterator[tuple[str, bool, str]]:
    """Nothing on a machine that was not set up for an NPU."""
    release = installed("triton-ascend")
    if release or installed("torch_npu"):
        cause = why_no_triton()
        yield "triton-ascend", not cause, cause or str(release)


def installed(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def _release(text: str) -> str:
    """2.7.1 of 2.7.1+cpu, 2.7.1.post4 or 2.7.1rc1."""
    return found[0] if (found := re.match(r"\d+\.\d+\.\d+", text)) else ""
