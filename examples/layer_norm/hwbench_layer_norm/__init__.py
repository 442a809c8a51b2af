"""The layer_norm op and its kernels. Every pytest run imports this file, so torch comes late."""

from collections.abc import Callable, Iterator
from typing import Any

import hwbench

hwbench.require_api(1)


@hwbench.hookimpl
def hwbench_ops() -> list[hwbench.Op]:
    from hwbench_layer_norm.op import OP

    return [OP]


@hwbench.hookimpl
def hwbench_kernels(backend: hwbench.Backend) -> Iterator[hwbench.Kernel]:
    if "torch" in backend.languages:
        yield hwbench.Kernel(op="layer_norm", name="torch", load=_torch, baseline=True)
    if "triton" in backend.languages:
        yield hwbench.Kernel(
            op="layer_norm", name="triton", load=_triton, simulated=True, priority=1
        )


def _torch(device: hwbench.Device) -> Callable[..., Any]:
    from torch.nn.functional import layer_norm

    return lambda x, weight, bias, eps: layer_norm(x, x.shape[-1:], weight, bias, eps)


def _triton(device: hwbench.Device) -> Callable[..., Any]:
    try:
        from hwbench_layer_norm.kernel import layer_norm
    except ImportError as error:
        raise hwbench.Unavailable(f"{error}: install triton") from None
    return layer_norm
