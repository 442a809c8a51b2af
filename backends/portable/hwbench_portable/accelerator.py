"""The device path that CUDA, ROCm and Ascend share."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from hwbench import TorchDevice, Unavailable
from hwbench_portable.chips import require_triton, triton_version


class TritonDevice(TorchDevice):
    """A torch accelerator that runs the portable kernels. Subclasses set `limits`."""

    def __init__(self, kind: str, index: int | None) -> None:
        super().__init__(kind, index)
        self.reference_device = self.torch_device
        self.details = triton_version()

    def require_triton(self) -> None:
        """Raises `Unavailable` unless Triton can launch a kernel here."""
        require_triton(compiled=True)
        if self._launch_error:
            raise Unavailable(f"Triton cannot launch on {self.name}: {self._launch_error}")

    @cached_property
    def _launch_error(self) -> str | None:
        try:
            from hwbench_portable.triton_kernels.probe import launch

            launch(self.torch_device)
        except torch.OutOfMemoryError:
            # That may pass, and is no fault of Triton's, so it is not remembered.
            raise
        except Exception as error:
            return " ".join(str(error).split())[:300] or type(error).__name__
        return None

    def readers(self) -> list[Callable[[Tensor], object]]:
        try:
            self.require_triton()
        except Unavailable:
            return super().readers()
        from hwbench_portable.triton_kernels.read import readers

        return super().readers() + readers(self)
