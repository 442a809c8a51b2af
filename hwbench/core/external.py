"""A device that torch does not know, reached through upload, download and synchronize."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hwbench.core.device import Device
from hwbench.core.dtypes import dtype_name, torch_dtype
from hwbench.core.errors import Declined, Unavailable
from hwbench.core.lists import flattened, substituted

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST_UPLOAD = 1 << 32


@dataclass(frozen=True)
class DeviceArray:
    """What a kernel on an `ExternalDevice` gets in a tensor's place. Sizes count elements."""

    memory: Any
    """What `upload` returned. It also holds the guard bands, so `offset` is rarely 0."""
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def is_contiguous(self) -> bool:
        return all(
            size == 1 or stride == math.prod(self.shape[axis + 1 :])
            for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True))
        )


class ExternalDevice(Device, ABC):
    """Tensors are prepared and judged on the host, and travel whole, with their guard bands."""

    clock_name: str | None = None
    """Set this, and implement `busy_us`, to be timed by the device's clock and not the host's."""

    @abstractmethod
    def upload(self, data: memoryview) -> Any:
        """New device memory that holds a copy of these bytes."""

    @abstractmethod
    def download(self, memory: Any) -> bytes:
        """All the bytes of that memory."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work, and raise any error that it met."""

    def busy_us(self) -> float:
        """The device time of the kernels since this was last called. It follows `synchronize`."""
        raise NotImplementedError

    @property
    def flushes(self) -> bool:
        is_own = getattr(self.flush_cache, "__func__", None) is not ExternalDevice.flush_cache
        return is_own and super().flushes

    def flush_cache(self) -> None:
        """Read enough to empty the device's cache, and set `cache_bytes` to its size."""

    def peak_bytes(self, call: Callable[[], object]) -> None:
        return None

    def _send(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        from torch import Tensor

        flat = flattened(arguments).items()
        uploads = {name: self._uploaded(value) for name, value in flat if isinstance(value, Tensor)}
        return substituted(arguments, uploads)

    def _fetch(self, arguments: Mapping[str, Any], sent: Mapping[str, Any], returned: Any) -> Any:
        self.synchronize()
        tensors = flattened(arguments)
        for name, array in flattened(sent).items():
            if isinstance(array, DeviceArray):
                _bytes_under(tensors[name])[:] = self.download(array.memory)
        return self._downloaded(returned)

    def _uploaded(self, tensor: Tensor) -> DeviceArray:
        if tensor.requires_grad:
            raise Declined("autograd does not reach this device: it needs hwbench.with_backward")
        if tensor.untyped_storage().nbytes() > _LARGEST_UPLOAD:
            raise Unavailable("it would upload more than 4 GiB for one tensor")
        return DeviceArray(
            self.upload(_bytes_under(tensor)),
            dtype_name(tensor.dtype),
            tuple(tensor.shape),
            tensor.stride(),
            int(tensor.storage_offset()),
        )

    def _downloaded(self, array: Any) -> Any:
        import torch

        if isinstance(array, tuple | list):
            return [self._downloaded(item) for item in array]
        if not isinstance(array, DeviceArray):
            return array
        if 0 in array.shape:
            return torch.empty(array.shape, dtype=torch_dtype(array.dtype))
        data = bytearray(self.download(array.memory))
        flat = torch.frombuffer(data, dtype=torch_dtype(array.dtype))
        return flat.as_strided(array.shape, array.strides, array.offset)


def _bytes_under(tensor: Tensor) -> memoryview:
    import torch

    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy().data
