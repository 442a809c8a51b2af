"""An Ascend device. Only its profiler differs from the other accelerators'."""

import csv
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory

import torch_npu

from hwbench_npu.chips import limits
from hwbench_portable.accelerator import TritonDevice


class NpuDevice(TritonDevice):
    def __init__(self, index: int) -> None:
        super().__init__("npu", index)
        # The chip has no float64.
        self.reference_device = "cpu"
        self.limits = limits(self.properties.vector_core_num)
        self.details = {**self.details, "torch_npu": torch_npu.__version__}

    def trace(self, work: Callable[[], None]) -> list[tuple[str, int, int]]:
        # torch_npu's profiler gives its results only as files.
        profiler = torch_npu.profiler
        with TemporaryDirectory() as folder:
            with profiler.profile(
                activities=[profiler.ProfilerActivity.NPU],
                on_trace_ready=profiler.tensorboard_trace_handler(folder),
            ):
                work()
            events = []
            for table in Path(folder).rglob("kernel_details.csv"):
                for row in csv.DictReader(table.read_text(encoding="utf-8").splitlines()):
                    # Microseconds since 1970 have more digits than a float holds.
                    start, length = (
                        int(Decimal(row[column]) * 1000)
                        for column in ("Start Time(us)", "Duration(us)")
                    )
                    events.append((row["Name"], start, start + length))
            return events
