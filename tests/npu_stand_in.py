"""torch_npu as its documentation and source describe it, over a clock that only kernels advance."""

import csv
import json
import shutil
from collections import defaultdict
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

COLUMNS = ["Device_id", "Name", "Type", "Accelerator Core", "Start Time(us)", "Duration(us)"]
COPY = "MEMCPY_ASYNC"
VECTOR_CORE_FAULT = (
    "npuSynchronizeDevice:NPUStream.cpp:435 NPU function error: aclrtSynchronizeDevice, "
    "error code is 507035\n[Error]: The vector core execution is abnormal."
)


class Shifts(TorchDispatchMode):
    """op-plugin makes a shift's result like its left operand, and promotes neither operand."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.__rshift__.Tensor, torch.ops.aten.__lshift__.Tensor):
            left, right = args
            assert left.dtype == right.dtype
            args = left, right.expand(left.shape)
        return func(*args, **(kwargs or {}))


class Launches(TorchDispatchMode):
    """Each of torch's operators takes 2 µs of the NPU's clock. A DMA engine makes the copies."""

    def __init__(self, npu):
        super().__init__()
        self.npu = npu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.npu.launch(COPY if func is torch.ops.aten.copy_.default else str(func), 2000)
        return func(*args, **(kwargs or {}))


class Npu:
    """`torch_npu.npu`. Kernels queue on streams, and a fault shows at each later wait."""

    def __init__(self):
        self.count, self.current, self.synchronized = 4, None, []
        self.opened = []
        self.fault, self.profiles = None, True
        self._now_ns, self._busy_until = 1_766_678_400_000_001_234, defaultdict(int)
        self._ran = []

    def package(self):
        profiler = SimpleNamespace(
            profile=self._profile,
            ProfilerActivity=SimpleNamespace(NPU="npu"),
            tensorboard_trace_handler=Path,
        )
        spec = ModuleSpec("torch_npu", None)
        return SimpleNamespace(__spec__=spec, __version__="2.7.1", npu=self, profiler=profiler)

    def launch(self, name, length_ns, stream=0):
        start = max(self._now_ns, self._busy_until[stream])
        self._busy_until[stream] = start + length_ns
        self._ran.append((stream, name, start, length_ns))

    def is_available(self):
        return self.count > 0

    def device_count(self):
        return self.count

    def set_device(self, device):
        self.current = device
        self.opened.append(device)

    def get_device_properties(self, device):
        return SimpleNamespace(name="Ascend910B1", L2_cache_size=192 << 20, vector_core_num=48)

    def reset_peak_memory_stats(self, device):
        pass

    def memory_stats(self, device):
        return {"requested_bytes.all.current": 0, "requested_bytes.all.peak": 0}

    def synchronize(self, device=None):
        self.synchronized.append(device)
        if self.fault:
            raise RuntimeError(self.fault)
        self._now_ns = max([self._now_ns, *self._busy_until.values()])

    def Event(self, enable_timing=False):
        assert enable_timing
        event = SimpleNamespace()
        event.record = lambda: setattr(event, "ns", max(self._now_ns, self._busy_until[0]))
        event.elapsed_time = lambda end: (end.ns - event.ns) / 1e6
        return event

    @contextmanager
    def _profile(self, *, activities, on_trace_ready):
        assert activities == ["npu"]
        self._ran.clear()
        yield
        print("[INFO] profiler.py: Start parsing profiling data")
        # Where its analysis fails, torch_npu logs that, and writes no table.
        if not (self.profiles and shutil.which("msprof")):
            return
        folder = on_trace_ready / "host_1_20260101_ascend_pt/ASCEND_PROFILER_OUTPUT"
        folder.mkdir(parents=True)
        timeline = [{"name": "process_name", "args": {"name": "Ascend Hardware"}}, {"name": "Free"}]
        with (folder / "kernel_details.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(COLUMNS)
            for _, name, start, length in sorted(self._ran, key=lambda ran: ran[0]):
                at, us = f"{start // 1000}.{start % 1000:03}", length / 1000
                kind = "SDMA_SQE" if name == COPY else "AI_VECTOR_CORE"
                timeline.append({"name": name, "ts": at, "dur": us, "args": {"Task Type": kind}})
                if name != COPY:
                    table.writerow([self.current, name, name, kind, f"{at}\t", us])
        (folder / "trace_view.json").write_text(json.dumps(timeline))
