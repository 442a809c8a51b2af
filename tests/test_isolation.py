"""A kernel is the code that Python would run, and its verdict is what it would be alone."""

import sys
from pathlib import Path

import pytest
import torch

from hwbench.core.global_state import GlobalState
from hwbench.core.settings import Settings
from hwbench.plugins.loaded_files import loaded_files
from hwbench.worker.bench import Bench
from made_up import softmax_cases
from support import case_of, command, results_in, write

CASE = "softmax[rows=2,cols=8,dtype=float32]"
SCALED = "def f(x):\n    return x.softmax(-1) * FACTOR\n"


@pytest.fixture
def statuses(tmp_path, monkeypatch):
    """Of kernels that share one process, as the two sides of --bitwise do."""
    monkeypatch.chdir(tmp_path)
    modules, on = set(sys.modules), Bench(Settings("cpu"))
    yield lambda *names, case=CASE: [on.evaluate(case_of(case), n, False).status for n in names]
    for name in {"mylib", "common", "common.util"} - modules:
        sys.modules.pop(name, None)


def test_a_module_beside_the_kernel_beats_an_installed_one(tmp_path, monkeypatch, statuses):
    write(tmp_path / "site-packages" / "mylib.py", "FACTOR = 1")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    write(tmp_path / "own" / "mylib.py", "FACTOR = 2")
    write(tmp_path / "lib" / "mylib.py", "FACTOR = 2")
    for folder in ("plain", "own"):
        write(tmp_path / folder / "k.py", "from mylib import FACTOR\n" + SCALED)
    grows = "import sys\nsys.path.insert(0, 'lib')\nfrom mylib import FACTOR\n"
    write(tmp_path / "grows" / "k.py", grows + SCALED)
    found = statuses("plain/k.py:f", "own/k.py:f", "grows/k.py:f", "plain/k.py:f")
    assert found == ["passed", "failed", "failed", "passed"]


@pytest.mark.parametrize("package", [True, False])
def test_two_checkouts_each_get_their_own_modules(tmp_path, statuses, package):
    source = """
        import pathlib, sys
        sys.path.insert(0, str(pathlib.Path(__file__).parent.parent))
        import common.util

        def f(x):
            from common.util import FACTOR
            assert FACTOR == common.util.FACTOR
            return x.softmax(-1) * FACTOR
        """
    for checkout, factor in (("old", 1), ("new", 2)):
        write(tmp_path / checkout / "kernels" / "k.py", source)
        write(tmp_path / checkout / "common" / "util.py", f"FACTOR = {factor}")
        if package:
            write(tmp_path / checkout / "common" / "__init__.py", "")
    old, new = (f"{name}/kernels/k.py:f" for name in ("old", "new"))
    assert statuses(old, new, old) == ["passed", "failed", "passed"]
    assert "common" not in sys.modules


def test_a_file_named_like_a_library_does_not_hide_it(tmp_path, statuses):
    write(tmp_path / "torch.py", "import torch\ndef f(x):\n    return torch.softmax(x, -1)")
    assert statuses("torch.py:f") == ["passed"]


CHANGES = {
    "torch.set_default_dtype(torch.float16)": "torch.empty(1).dtype == torch.float16",
    "torch.autocast('cpu').__enter__()": "torch.is_autocast_enabled('cpu')",
    "torch.set_float32_matmul_precision('high')": "torch.backends.cuda.matmul.allow_tf32",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'": (
        "torch.backends.cuda.matmul.fp32_precision == 'tf32'"
    ),
    "torch.backends.fp32_precision = 'tf32'": "torch.backends.fp32_precision == 'tf32'",
    "torch.set_default_device('meta')": "torch.empty(1).is_meta",
    "torch.set_grad_enabled(False)": "not torch.is_grad_enabled()",
    "torch.set_flush_denormal(True)": "torch.tensor(1e-30).mul(1e-10).item() == 0",
    "os.chdir('/')": "os.getcwd() == '/'",
    "os.environ['FAST_MATH'] = '1'": "'FAST_MATH' in os.environ",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_setting_holds_for_the_kernel_that_made_it_and_no_other(tmp_path, statuses, change):
    body = f"def f(x):\n    assert ({CHANGES[change]}) == SET\n    return x.softmax(-1)\n"
    write(tmp_path / "sets.py", f"import os, torch\nSET = True\n{change}\n{body}")
    write(tmp_path / "plain.py", f"import os, torch\nSET = False\n{body}")
    before = GlobalState("cpu")._read()
    assert statuses("sets.py:f", "plain.py:f", "sets.py:f") == ["passed"] * 3
    assert GlobalState("cpu")._read() == before


@pytest.mark.parametrize("target", ["torch.nn.functional.gelu", "torch.Tensor.exp"])
def test_a_kernel_that_patches_torch_does_not_change_the_reference(tmp_path, target):
    reference = f"""
        import torch

        def reference(x):
            return {target}(x)

        def inputs():
            return (torch.randn(8),)
        """
    kernel = f"""
        import torch

        {target} = lambda x: x * torch.sigmoid(1.702 * x)

        def fast(x):
            return {target}(x)
        """
    write(tmp_path / "ref.py", reference)
    write(tmp_path / "k.py", kernel)
    options = ["--backend", "cpu", "--test", "precision", "--case", "reference"]
    done = command(
        "run", *options, "--reference", "ref.py:reference", "--kernel", "k.py:fast", cwd=tmp_path
    )
    assert (done.returncode, "1 failed" in done.stdout) == (1, True), done.stdout + done.stderr


def test_a_tf32_flag_does_not_break_the_ceilings(tmp_path):
    source = "import torch\ntorch.backends.fp32_precision = 'tf32'\ndef f(a, b):\n    return a @ b"
    on, kernel = Bench(Settings("cpu")), f"{write(tmp_path / 'k.py', source)}:f"
    on.device.free_bytes = lambda: 1 << 22
    result = on.evaluate(case_of("matmul[m=4,n=4,k=4,dtype=bfloat16]"), kernel, True)
    assert (result.status, result.timing.roof.matrix_dtype) == ("passed", "bfloat16")
    assert torch.get_float32_matmul_precision() == "highest"


def test_what_no_setting_undoes_is_kept_apart_by_a_process(tmp_path):
    source = """
        import torch
        torch.Tensor.patched = True

        @torch.library.custom_op("mine::softmax", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            return x.softmax(-1) * {}

        def f(x):
            return torch.ops.mine.softmax(x)
        """
    write(tmp_path / "new.py", source.format(2))
    write(tmp_path / "old.py", source.format(1))
    run = ["run", "--backend", "cpu", "--test", "precision", *softmax_cases(1, 2)]
    run += ["--kernel", "new.py:f", "--kernel", "old.py:f", "--json", "out.json"]
    command(*run, cwd=tmp_path)
    found = [result["status"] for result in results_in(tmp_path / "out.json")]
    assert found == ["failed", "passed"] * 2


def test_two_definitions_of_one_operator_are_not_called_bitwise_equal(tmp_path):
    source = """
        import torch

        @torch.library.custom_op("twice::softmax", mutates_args=())
        def f(x: torch.Tensor) -> torch.Tensor:
            return x.softmax(-1)
        """
    on = Bench(Settings("cpu"))
    old, new = (f"{write(tmp_path / name, source)}:f" for name in ("old.py", "new.py"))
    assert on.evaluate(case_of(CASE), old, False).status == "passed"
    assert "defines the operator twice::softmax again" in on.evaluate(case_of(CASE), new, 0).reason


def test_the_files_that_a_kernel_really_loads_are_recorded(tmp_path, monkeypatch, statuses):
    source = """
        import pathlib, sys
        here = pathlib.Path(__file__).parent
        sys.path.append(str(here.parent))
        from common import util
        import on_the_path, installed_one

        def f(x):
            import late
            (here / "table.txt").read_text()
            (here / "../common/tune.json").read_text()
            pathlib.Path("/proc/self/status").read_text()
            (here.parent / "far" / "main.cu").read_text()
            (here / "log.txt").write_text("")
            (here / "log.txt").read_text()
            return x.softmax(-1)
        """
    loaded = {
        "kernels/k.py": source,
        "kernels/late.py": "",
        "kernels/table.txt": "",
        "kernels/csrc/scale.h": "",
        "common/util.py": "",
        "common/tune.json": "",
        "far/main.cu": '#include "inner/deep.cuh"',
        "far/inner/deep.cuh": "",
        "path/on_the_path/__init__.py": "",
    }
    others = {"kernels/unused.py": "", "site-packages/installed_one/__init__.py": ""}
    for name, text in {**loaded, **others}.items():
        write(tmp_path / name, text)
    for folder in ("path", "site-packages"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    assert statuses("kernels/k.py:f") == ["passed"]
    found = [Path(name) for name in loaded_files().take_fresh()]
    own = {str(path.relative_to(tmp_path)) for path in found if path.is_relative_to(tmp_path)}
    assert own == {*loaded, "site-packages/installed_one"}
