"""The device path that CUDA, ROCm and Ascend share."""

from collections.abc import Callable

from torch import Tensor

from hwbench import TorchDevice, Unavailable
from hwbench_portable.chips import require_triton, triton_version


class TritonDevice(TorchDevice):
    """A torch accelerator that runs the portable kernels. Subclasses set `limits`."""

    def __init__(self, kind: str, index: int | None) -> None:
        super().__init__(kind, index)
        self.reference_device = self.torch_device
        self.details = triton_version()

    def readers(self) -> list[Callable[[Tensor], object]]:
        try:
            require_triton(compiled=True)
        except Unavailable:
            return super().readers()
        from hwbench_portable.triton_kernels.read import readers

        return super().readers() + readers(self)
