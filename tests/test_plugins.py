"""Other people's plugins: broken ones, and devices that torch does not know."""

import itertools

import numpy as np
import pytest
import torch

import hwbench
from hwbench.cli.scaffold import new_plugin
from hwbench.core.settings import Settings
from hwbench.plugins.registry import DISABLED_VARIABLE, Registry, registry, validate_op
from hwbench.worker.bench import Bench
from support import evaluate, install

HOOK = "import hwbench\n@hwbench.hookimpl\n"
BROKEN = {
    "raises": ("raise OSError('no driver')", "OSError: no driver"),
    "exits": ("raise SystemExit(3)", "SystemExit"),
    "too_new": ("import hwbench\nhwbench.require_api(99)", "needs API version 99"),
    "misspelt": (HOOK + "def hwbench_opz(): ...", "unknown hook 'hwbench_opz'"),
    "hook_raises": (HOOK + "def hwbench_ops(): 1 / 0", "aaa_hook_raises.py:3)"),
    "wrong_type": (HOOK + "def hwbench_backends(): return ['tpu']", "not a hwbench.Backend"),
    "unknown_random_input": (
        HOOK + "def hwbench_ops():\n import dataclasses, hwbench_references.sample as sample\n"
        " return [dataclasses.replace(sample.OP, name='theirs', random_input='noise')]",
        "random_input, 'noise', is no input",
    ),
    "same_backend": (
        HOOK + "def hwbench_backends():\n import hwbench_cpu\n return [hwbench_cpu.Cpu()]",
        "the name 'cpu' is taken",
    ),
    "same_kernel": (
        HOOK
        + "def hwbench_kernels(): return [hwbench.Kernel(op='softmax', name='torch', load=id)]",
        "softmax already has a kernel 'torch'",
    ),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_plugin_is_named_and_the_rest_load(tmp_path, monkeypatch, name):
    source, cause = BROKEN[name]
    install(tmp_path, f"aaa_{name}", source)
    monkeypatch.syspath_prepend(tmp_path)
    found = Registry()
    assert (found.ops.keys(), found.backends.keys()) == (
        registry().ops.keys(),
        registry().backends.keys(),
    )
    assert any(
        kernel.op == "softmax" and kernel.baseline for kernel in found.kernels(found.backend("cpu"))
    )
    assert cause in found.problems[f"plugin aaa_{name}"]
    with pytest.raises(hwbench.UsageError, match=f"unknown op 'theirs'.*aaa_{name} is broken"):
        found.op("theirs")


def test_the_built_in_ops_pass_the_validation_of_plugins_ops():
    assert registry().ops
    for op in registry().ops.values():
        validate_op(op)


def test_a_plugin_can_be_disabled(monkeypatch):
    monkeypatch.setenv(DISABLED_VARIABLE, "rocm")
    assert "rocm" not in Registry().backends
    monkeypatch.setenv(DISABLED_VARIABLE, "rocn")
    with pytest.raises(hwbench.UsageError, match="Did you mean rocm"):
        Registry()


class Remote(hwbench.ExternalDevice):
    name, clock_name = "remote", "remote clock"

    def upload(self, data):
        return bytearray(data)

    def download(self, memory):
        return bytes(memory)

    def synchronize(self):
        pass

    def busy_us(self):
        return 7.0


class RemoteBackend(hwbench.Backend):
    name, languages = "remote", ()

    def open(self, index):
        return Remote()


def flat(array):
    return np.frombuffer(array.memory, np.float32)


def view(array):
    strides = [4 * stride for stride in array.strides]
    return np.ndarray(array.shape, np.float32, array.memory, 4 * array.offset, strides)


def remote_softmax(x, y):
    view(y)[:] = torch.tensor(view(x)).softmax(-1).numpy()


@pytest.fixture
def remote(monkeypatch):
    monkeypatch.setitem(registry().backends, "remote", RemoteBackend())
    kernel = hwbench.Kernel(op="softmax", name="own", load=lambda device: remote_softmax)
    monkeypatch.setitem(registry()._kernels, "remote", [kernel])
    return Bench(Settings("remote"))


CASE = "softmax[rows=3,cols=5,dtype=float32,layout=sliced]"


def test_an_external_device_is_timed_by_its_own_clock_and_claims_nothing_more(remote):
    timing = evaluate(CASE, "own", remote, timed=True).timing
    assert (timing.median_us, timing.timer, timing.cache) == (7, "remote clock", "unflushed")
    assert (timing.floor_us, timing.peak_extra_bytes) == (None, None)


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        (lambda x, y, call: flat(y).put(y.offset - 1, 0), "wrote outside y, at offset -1"),
        (lambda x, y, call: view(x).fill(0), "changed its input x"),
        (lambda x, y, call: call == 6 and view(y).fill(0), "timed call"),
    ],
)
def test_an_external_device_gets_every_check(remote, mistake, reason):
    calls = itertools.count()

    def kernel(x, y):
        remote_softmax(x, y)
        mistake(x, y, next(calls))

    assert reason in evaluate(CASE, kernel, remote, timed=True).reason


def test_an_external_kernel_may_return_its_own_array(remote):
    def kernel(x):
        y = hwbench.DeviceArray(bytearray(60), "float32", (3, 5), (5, 1))
        remote_softmax(x, y)
        return y

    assert evaluate(CASE, kernel, remote).status == "passed"
    assert evaluate(CASE.replace("]", ",grad=true]"), kernel, remote).status == "unsupported"


def test_the_op_interface_allocates_for_a_kernel_that_fills(remote):
    x = torch.arange(6.0).reshape(3, 2).T
    torch.testing.assert_close(hwbench.open_backend("remote").ops.softmax(x=x), x.softmax(-1))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../up", "cannot name"),
        ("9x", "cannot name"),
        ("cuda", "taken"),
        ("models", "taken"),
        ("there", "File exists"),
    ],
)
def test_new_plugin_refuses(tmp_path, monkeypatch, name, message):
    (tmp_path / "there").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hwbench.UsageError, match=message):
        new_plugin(name)
    assert [path.name for path in tmp_path.rglob("*")] == ["there"]
