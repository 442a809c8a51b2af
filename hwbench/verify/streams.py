"""Whether a kernel's work is in order with the stream of its caller."""

from collections.abc import Mapping
from functools import cache
from timeit import repeat

from torch import Tensor

from hwbench.core.device import TorchDevice
from hwbench.core.errors import KernelFault
from hwbench.verify.compare import first_difference

UNJOINED = "work on a stream that is not joined to the caller's"
# Longer than the host takes over a call.
_HELD_S = 0.004
_TIMED_CYCLES = 1 << 20


def hold_back(device: TorchDevice) -> None:
    """Keep the current stream busy, so that the host queues all that follows before it starts."""
    if hasattr(device.module, "_sleep"):
        device.module._sleep(int(_HELD_S * _cycles_a_second(device)))


@cache
def _cycles_a_second(device: TorchDevice) -> float:
    """Vendors count them on different clocks."""

    def sleep() -> None:
        device.module._sleep(_TIMED_CYCLES)
        device.synchronize()

    return _TIMED_CYCLES / min(repeat(sleep, number=1, repeat=5))


def require_finished(next_in_stream: Mapping[str, Tensor], final: Mapping[str, Tensor]) -> None:
    """Of the outputs as the caller's stream copied them, and once all work was done."""
    for name, tensor in final.items():
        if difference := first_difference(next_in_stream[name], tensor):
            fault = KernelFault(f"the caller's stream read {name} unfinished: {difference}")
            fault.cause = UNJOINED
            raise fault
