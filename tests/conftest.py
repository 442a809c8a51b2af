import os
import sys
from functools import partial

import pytest

from environments import ROOT, Environment, copy_of
from hwbench_portable.compiler import cache_folder
from warm_start import warm_python

# Two test processes share two cores, and threads that spin would slow both.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A compilation takes seconds, so only the tests of the compilers ask for them.
os.environ["HWBENCH_COMPILER_CHECKS"] = "0"


@pytest.fixture
def compiler_checks(monkeypatch):
    monkeypatch.delenv("HWBENCH_COMPILER_CHECKS")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Ceilings measured on a busy test machine must not reach the developer's own cache.

    What compilers built is named by its content, so all processes and all runs share that.
    """
    shared = {name: cache_folder(name) for name in ("compiler", "hip", "nvrtc")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        for name, folder in shared.items():
            folder.mkdir(parents=True, exist_ok=True)
            cache_folder(name).parent.mkdir(exist_ok=True)
            cache_folder(name).symlink_to(folder)
        yield


@pytest.fixture(scope="session")
def _warm_python():
    with warm_python() as python:
        yield python


@pytest.fixture(autouse=True)
def _warm_start(_warm_python, request):
    """A device's driver is not safe to fork."""
    with pytest.MonkeyPatch.context() as patch:
        if not any(map(request.node.get_closest_marker, ("cold_start", "cuda", "rocm", "npu"))):
            patch.setattr(sys, "executable", _warm_python)
        yield


@pytest.fixture(scope="session")
def _with_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    base = Environment.create(folder / "env")
    copy_of(ROOT, folder / "source")
    base.shell("pip wheel --no-deps ./source && rm -r source", folder)
    base.shell('pip install pytest transformers "$(ls *.whl)[sim]"', folder)
    return base


@pytest.fixture
def user(_with_wheel, tmp_path_factory, tmp_path):
    """Runs shell commands in a folder that holds the examples, with the built wheel installed."""
    copy_of(ROOT / "examples", tmp_path / "examples")
    return partial(_with_wheel.layered(tmp_path_factory.mktemp("env")).shell, cwd=tmp_path)
