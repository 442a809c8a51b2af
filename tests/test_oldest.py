"""hwbench with the oldest libraries that it accepts, installed as an Ascend user would.

`.ci/oldest` makes that environment. Its torch is the one that the vendor tests torch_npu with.
"""

import os
import subprocess
from importlib.metadata import distributions
from pathlib import Path

import pytest

from environments import ROOT, Environment
from hwbench.plugins.registry import registry
from hwbench_npu.toolchain import folder
from support import results_in, write
from toolchains import need

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("oldest")]

OLDEST = Path(os.environ.get("HWBENCH_TEST_OLDEST", ROOT / ".venv/oldest"))
SITE = "lib/python3.11/site-packages"
# Saves each process the seconds that torch_npu takes to find that CANN is absent.
NO_NPU = "TORCH_DEVICE_BACKEND_AUTOLOAD=0"
IN_ONE_PROCESS = """
    import hwbench, torch

    def doubling(graph, example_inputs):
        return lambda *inputs: [2 * output for output in graph(*inputs)]

    @torch.compile(backend=doubling)
    def softmax(x):
        return x.float().softmax(-1).to(x.dtype)

    try:
        hwbench.check("softmax", softmax, backend="cpu", case="softmax[rows=1,cols=1]")
    except AssertionError as error:
        print(error)

    sm_90 = hwbench.open_backend("cuda", mode="sim", target="sm_90")
    ones = torch.ones(1, 16, 1, 16, dtype=torch.float16)
    print("attention gives", sm_90.ops.attention(q=ones, k=ones, v=ones, causal=True).mean().item())
"""


def versions_in(path):
    return {package.name: package.version for package in distributions(path=[str(path)])}


@pytest.fixture(scope="module")
def ascend_user(_with_wheel, tmp_path_factory):
    need((OLDEST / "bounds").exists(), "the environment that .ci/oldest makes")
    need(triton_ascend := list(folder().glob(f"{SITE}/triton*")), "hwbench install-ascend")
    user = Environment(tmp_path_factory.mktemp("oldest") / "env")
    making = ["-m", "venv", "--without-pip", "--system-site-packages", user.prefix]
    subprocess.run([OLDEST / "bin/python", *making], check=True)
    # To save downloading it again. It comes without the toolchain's pybind11.
    for path in triton_ascend:
        (user.prefix / SITE / path.name).symlink_to(path)
    # torch_npu asks for the label that pytorch.org gives its CPU builds.
    release = versions_in(OLDEST / SITE)["torch"]
    metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {release}+cpu\n"
    write(user.prefix / SITE / f"torch-{release}+cpu.dist-info/METADATA", metadata)

    (wheel,) = _with_wheel.prefix.parent.glob("*.whl")
    pip = f"env -u PIP_CONSTRAINT python -m pip install --no-compile '{wheel}[npu]'"
    user.shell(f"{pip} torch_npu=={release}", user.prefix)
    return user


def test_the_npu_extra_replaces_nothing_and_imports(ascend_user, tmp_path):
    added, oldest = versions_in(ascend_user.prefix / SITE), versions_in(OLDEST / SITE)
    assert added.keys() & oldest.keys() == {"torch"}
    assert added["torch"] == f"{oldest['torch']}+cpu"
    rows = " ".join(ascend_user.shell("hwbench doctor", tmp_path).split())
    # The real torch_npu gets as far as looking for CANN, and the real triton-ascend runs a kernel.
    assert "torch_npu does not load (libhccl.so" in rows
    assert "npu triton-ascend ok 3.2.0 npu simulator ok" in rows


def test_the_smoke_suite_passes(ascend_user, tmp_path):
    run = "hwbench run --backend cpu --suite smoke --test precision --json out.json"
    ascend_user.shell(f"{NO_NPU} {run}", tmp_path)
    results = results_in(tmp_path / "out.json")
    assert {(r["op"], r["status"]) for r in results} == {(op, "passed") for op in registry().ops}


def test_a_compiled_kernel_is_compiled_and_attention_needs_no_descriptors(ascend_user, tmp_path):
    script = write(tmp_path / "script.py", IN_ONE_PROCESS)
    printed = ascend_user.shell(f"{NO_NPU} PYTHONPATH='{OLDEST}/triton' python {script}", tmp_path)
    assert "is 2, expected 1" in printed and "attention gives 1.0" in printed
