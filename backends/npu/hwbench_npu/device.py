"""An Ascend device. Its profiler and its Triton differ from the other accelerators'."""

import csv
import json
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from decimal import Decimal
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import torch_npu

from hwbench import Unavailable
from hwbench_npu.chips import limits
from hwbench_npu.stack import why_no_triton
from hwbench_portable.accelerator import TritonDevice

_NO_MSPROF = "msprof is not on the PATH, so times come from events: source CANN's set_env.sh"
_COPY_TASKS = ("SDMA_SQE", "PCIE_DMA_SQE", "MEMCPY_ASYNC")


class NpuDevice(TritonDevice):
    def __init__(self, index: int) -> None:
        super().__init__("npu", index)
        # The chip has no float64.
        self.reference_device = "cpu"
        self.limits = limits(self.properties.vector_core_num)
        self.details = {**self.details, "torch_npu": torch_npu.__version__}

    def require_triton(self) -> None:
        if cause := why_no_triton():
            raise Unavailable(cause)
        super().require_triton()

    def findings(self) -> Iterator[tuple[str, bool, str]]:
        msprof = shutil.which("msprof")
        yield "profiler", bool(msprof), msprof or _NO_MSPROF

    def trace(self, work: Callable[[], None]) -> list[tuple[str, int, int]]:
        """Takes seconds, however short the work: torch_npu has msprof export it to files."""
        if not shutil.which("msprof"):
            raise Unavailable(_NO_MSPROF)
        profiler = torch_npu.profiler
        with TemporaryDirectory() as folder, ExitStack() as exporting:
            with profiler.profile(
                activities=[profiler.ProfilerActivity.NPU],
                on_trace_ready=profiler.tensorboard_trace_handler(folder),
            ):
                work()
                # Each export prints its progress, from forks of this process.
                exporting.enter_context(redirect_stdout(StringIO()))
            kernels = list(_kernels(Path(folder)))
            # The timer's own kernel opens the trace, so any earlier copy is the profiler's.
            opened = min((start for _, start, _ in kernels), default=math.inf)
            return kernels + [copy for copy in _copies(Path(folder)) if copy[1] > opened]


def _kernels(folder: Path) -> Iterator[tuple[str, int, int]]:
    for table in folder.rglob("kernel_details.csv"):
        for row in csv.DictReader(table.read_text(encoding="utf-8").splitlines()):
            yield _event(row["Name"], row["Start Time(us)"], row["Duration(us)"])


def _copies(folder: Path) -> Iterator[tuple[str, int, int]]:
    """The table has only what the cores ran. The timeline also has the DMA engines' tasks."""
    for timeline in folder.rglob("trace_view.json"):
        for task in json.loads(timeline.read_bytes(), parse_float=str):
            if task.get("args", {}).get("Task Type") in _COPY_TASKS:
                yield _event(task["name"], task["ts"], task["dur"])


def _event(name: str, start_us: str, length_us: str) -> tuple[str, int, int]:
    # Microseconds since 1970 have more digits than a float holds.
    start, length = (int(Decimal(text) * 1000) for text in (start_us, length_us))
    return name, start, start + length
