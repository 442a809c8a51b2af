import os
from functools import partial

import pytest

from environments import ROOT, Environment, copy_of

# Two test processes share two cores, and threads that spin would slow both.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A compilation takes seconds, so only the tests of the compilers ask for them.
os.environ["HWBENCH_COMPILER_CHECKS"] = "0"


@pytest.fixture
def compiler_checks(monkeypatch):
    monkeypatch.delenv("HWBENCH_COMPILER_CHECKS")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Ceilings measured on a busy test machine must not reach the developer's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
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
