"""Sends Triton's launches to the simulator's engine.

TRITON_INTERPRET is not used. It takes effect only before Triton's first import and cannot be
undone, whereas these patches let simulated and compiled kernels share a process.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from hwbench_portable.simulator.engine.execution import execute
from hwbench_portable.simulator.launches import LAUNCHERS, redirect_launches
from hwbench_portable.simulator.monitor import Monitor
from hwbench_portable.simulator.patching import restored


@contextmanager
def interpreting(monitor: Monitor) -> Iterator[None]:
    """Within this, every Triton launch is simulated and reported to `monitor`."""
    with restored(*LAUNCHERS):
        redirect_launches(monitor, partial(execute, monitor))
        yield
    monitor.require_finished_outputs()
