"""A device that torch does not know, whose memory is a bytearray."""

import torch

import hwbench
from hwbench.core.settings import Settings
from hwbench.plugins.registry import registry
from hwbench.worker.bench import Bench


class Foreign(hwbench.ExternalDevice):
    name = "foreign"

    def upload(self, data):
        return bytearray(data)

    def download(self, memory):
        return bytes(memory)

    def synchronize(self):
        pass


def view(array):
    flat = torch.frombuffer(array.memory, dtype=getattr(torch, array.dtype))
    return flat.as_strided(array.shape, array.strides, array.offset)


def as_array(tensor):
    tensor = tensor.contiguous()
    memory = bytearray(tensor.view(torch.uint8).numpy())
    dtype = str(tensor.dtype).removeprefix("torch.")
    return hwbench.DeviceArray(memory, dtype, tuple(tensor.shape), tensor.stride())


def softmax(x, y):
    view(y).copy_(view(x).float().softmax(-1))


def bench_on(monkeypatch, device, **kernels):
    """With the backend `foreign` installed, and a kernel `own` for each op that is named."""

    class Backend(hwbench.Backend):
        name, languages = "foreign", ()

        def open(self, index):
            return device

    offered = [
        hwbench.Kernel(op=op, name="own", load=lambda _, k=k: k) for op, k in kernels.items()
    ]
    monkeypatch.setitem(registry().backends, "foreign", Backend())
    monkeypatch.setitem(registry()._kernels, "foreign", offered)
    return Bench(Settings("foreign"))
