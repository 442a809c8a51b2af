"""An accelerator whose clock only the test moves."""

from types import SimpleNamespace

from hwbench import Device, TorchDevice
from hwbench.timing.readings import Subject
from hwbench.timing.sampler import Sampler
from hwbench.timing.timers import EventTimer, ProfilerTimer


class FakeDevice(Device):
    """Work is queued on streams, and the host only waits for it in `synchronize`."""

    name = "fake"
    stays_warm_s = 2.0
    cache_bytes = 1 << 20
    copy_to_host, copy_from_host = TorchDevice.copy_to_host, TorchDevice.copy_from_host

    def __init__(self):
        self.now_us, self.stream_ends, self.events = 0.0, {}, []
        self.module = SimpleNamespace(Event=lambda enable_timing: FakeEvent(self))
        self.log = []

    def launch(self, microseconds, stream="main", name="kernel"):
        start = max(self.now_us, self.stream_ends.get(stream, 0))
        self.stream_ends[stream] = start + microseconds
        self.events.append((name, round(start * 1000), round((start + microseconds) * 1000)))
        self.now_us += 5

    def host_work(self, microseconds):
        self.now_us += microseconds

    def synchronize(self):
        self.now_us = max([self.now_us, *self.stream_ends.values()]) + 10

    def trace(self, work):
        self.events = []
        work()
        return self.events

    def flush_cache(self):
        self.log.append("flush")
        self.launch(900, name="flush")

    def timers(self):
        profiler = ProfilerTimer(self)
        profiler._marker = SimpleNamespace(bitwise_not_=lambda: self.launch(1, name="marker"))
        return [profiler, EventTimer(self)]

    def sampler(self):
        sampler = Sampler(self, clock=lambda: self.now_us / 1e6)
        sampler.timers = self.timers()
        return sampler

    def time(self, run, **options):
        return self.sampler().measure([Subject(run)], **options)[0]


class FakeEvent:
    def __init__(self, device):
        self.device = device

    def record(self):
        self.at_us = max(self.device.now_us, self.device.stream_ends.get("main", 0))

    def elapsed_time(self, end):
        return (end.at_us - self.at_us) / 1000
