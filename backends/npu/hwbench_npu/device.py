"""An Ascend device. Its profiler and its Triton differ from the other accelerators'."""

import csv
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
            return [
                _event(row)
                for table in Path(folder).rglob("kernel_details.csv")
                for row in csv.DictReader(table.read_text(encoding="utf-8").splitlines())
            ]


def _event(row: dict[str, str]) -> tuple[str, int, int]:
    # Microseconds since 1970 have more digits than a float holds.
    start, length = (int(Decimal(row[name]) * 1000) for name in ("Start Time(us)", "Duration(us)"))
    return row["Name"], start, start + length
