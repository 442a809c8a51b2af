"""Whether a kernel's work is in order with the stream of its caller."""

from collections.abc import Mapping

from torch import Tensor

from hwbench.core.device import TorchDevice
from hwbench.core.errors import KernelFault
from hwbench.verify.compare import first_difference

UNJOINED = "work on a stream that is not joined to the caller's"
# Two or three milliseconds, which is longer than the host takes over a call.
_HELD_CYCLES = 1 << 22


def hold_back(device: TorchDevice) -> None:
    """Keep the current stream busy, so that the host queues all that follows before it starts."""
    if sleep := getattr(device.module, "_sleep", None):
        sleep(_HELD_CYCLES)


def require_finished(next_in_stream: Mapping[str, Tensor], final: Mapping[str, Tensor]) -> None:
    """Of the outputs as the caller's stream copied them, and once all work was done."""
    for name, tensor in final.items():
        if difference := first_difference(next_in_stream[name], tensor):
            fault = KernelFault(f"the caller's stream read {name} unfinished: {difference}")
            fault.cause = UNJOINED
            raise fault
