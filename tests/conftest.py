import gc
import os
import random
import shutil
import sys
from contextlib import suppress
from functools import partial

import pytest
from filelock import FileLock

from environments import ROOT, Environment, copy_of, declared
from hwbench_portable.compiler import cache_folder
from record import Record
from warm_start import warm_python

# Two test processes share two cores, and threads that spin would slow both.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A compilation takes seconds, so only the tests of the compilers ask for them.
os.environ["HWBENCH_COMPILER_CHECKS"] = "0"
# Containers often set this, and then each of hundreds of processes compiles hwbench again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Their tests are the longest. They start first, so that all processes end on short ones.
LONGEST_FIRST = (
    *("test_selftest", "test_ray", "test_install", "test_docs", "test_cuda_transformer"),
    *("test_cuda_quantised", "test_cuda", "test_scheduler", "test_capture", "test_rocm_device"),
    *("test_swin_stage", "test_pytest_plugin", "test_simulator", "test_builds", "test_compile"),
    "test_amd_kernels",
)
# These share something that is slow to start, so with `--dist loadgroup` one process runs them.
SHARED_FIXTURES = ("cluster", "browser", "sm_90_build")


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="note each check that passes in full")
    parser.addoption("--in-full", action="store_true", help="shorten no check that has passed")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
    for item in items:
        if "record" in item.fixturenames:
            item.add_marker("recorded")
        for name in set(SHARED_FIXTURES).intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(name))


@pytest.fixture
def record(request, shared_folder):
    option = request.config.option
    return Record(request.path, shared_folder / "record.lock", option.record, option.in_full)


@pytest.fixture
def compiler_checks(monkeypatch):
    monkeypatch.delenv("HWBENCH_COMPILER_CHECKS")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(shared_folder):
    """Ceilings measured on a busy test machine must not reach the developer's own cache.

    What compilers built is named by its content, so all processes and all runs share that.
    """
    shared = {name: cache_folder(name) for name in ("compiler", "hip", "nvrtc")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(shared_folder / "cache"))
        for name, folder in shared.items():
            folder.mkdir(parents=True, exist_ok=True)
            cache_folder(name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                cache_folder(name).symlink_to(folder)
        yield


@pytest.fixture(scope="session")
def _warm_python(_own_cache):
    with warm_python(sys.executable, os.environ) as python:
        yield str(python)


@pytest.fixture(autouse=True)
def _warm_start(_warm_python, request):
    """A device's driver is not safe to fork."""
    with pytest.MonkeyPatch.context() as patch:
        if not any(map(request.node.get_closest_marker, ("cold_start", "cuda", "rocm", "npu"))):
            patch.setattr(sys, "executable", _warm_python)
        yield


@pytest.fixture(autouse=True)
def _same_draws_in_any_order():
    random.seed(0)


@pytest.fixture(autouse=True)
def _device_memory_released(request):
    """The test processes share one GPU, and a far layout takes 8 GiB of it."""
    yield
    if request.node.get_closest_marker("cuda"):
        gc.collect()
        sys.modules["torch"].cuda.empty_cache()


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory, worker_id):
    """One for all the processes of this run."""
    own = tmp_path_factory.getbasetemp()
    return own if worker_id == "master" else own.parent


@pytest.fixture(scope="session")
def _with_wheel(shared_folder):
    folder = shared_folder / "wheel"
    with FileLock(shared_folder / "wheel.lock"):
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            base = Environment.create(folder / "env")
            base.borrow(*declared("sim"), "pytest", "transformers")
            copy_of(ROOT, folder / "source")
            base.shell("pip wheel --no-deps ./source && rm -r source", folder)
            base.shell('pip install "$(ls *.whl)[sim]" && touch ready', folder)
    return Environment(folder / "env")


@pytest.fixture
def user(_with_wheel, tmp_path_factory, tmp_path):
    """Runs shell commands in a folder that holds the examples, with the built wheel installed.

    hwbench and pytest start as forks, unless a command is given `first_on_path=None`.
    """
    copy_of(ROOT / "examples", tmp_path / "examples")
    layer = _with_wheel.layered(tmp_path_factory.mktemp("layer") / "env")
    with layer.forking() as commands:
        yield partial(layer.shell, cwd=tmp_path, first_on_path=commands)


@pytest.fixture(scope="session")
def _warm_commands(_with_wheel):
    with _with_wheel.forking() as commands:
        yield commands


@pytest.fixture
def quick_user(_with_wheel, _warm_commands, tmp_path):
    """As `user`, for commands that install nothing. All such tests share one environment."""
    copy_of(ROOT / "examples", tmp_path / "examples")
    return partial(_with_wheel.shell, cwd=tmp_path, first_on_path=_warm_commands)
