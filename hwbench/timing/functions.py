"""Times a user's functions on the user's own arguments, in this process."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hwbench.core.device import Device
from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.plugins.opening import open_device, place
from hwbench.results.records import Timing
from hwbench.timing.readings import Subject
from hwbench.timing.sampler import Sampler


def time_functions(
    functions: Mapping[str, Callable[..., Any]],
    arguments: Sequence[Any],
    prepare: Mapping[str, Callable[[], object]],
    cache: str,
    backend: Settings | str | None,
) -> dict[str, Timing]:
    tensors = [leaf for leaf in tree_leaves(list(arguments)) if isinstance(leaf, Tensor)]
    homes = {tensor.device for tensor in tensors if not tensor.is_cpu}
    with _current_device_kept() as current:
        index = next((home.index for home in homes), current if backend is None else None)
        where = backend if isinstance(backend, Settings) else place(backend, None, None, index)
        if where.simulated:
            raise UsageError("a simulation has no times")
        where = replace(where, cache=cache)
        device = open_device(where)[1]
        if elsewhere := homes - {torch.device(device.torch_device)}:
            raise UsageError(f"an argument lies on {elsewhere.pop()}, not on {device.torch_device}")
        sampler = _samplers().setdefault((device.name, device.index), Sampler(device))
        subjects = [
            Subject(partial(function, *arguments), prepare.get(name, lambda: None))
            for name, function in functions.items()
        ]
        timings = sampler.measure(_restoring(subjects, tensors, device), cache)
        for at, subject in enumerate(subjects):
            if timings[at].median_us <= 0:
                # It gave the accelerator no work, so all of its time is the host's.
                (timings[at],) = Sampler(Device()).measure(_restoring([subject], tensors, device))
    return dict(zip(functions, timings, strict=True))


@cache
def _samplers() -> dict[tuple[str, int], Sampler]:
    """Each remembers whether its device is warm, and keeps the buffer that flushes the cache."""
    return {}


@contextmanager
def _current_device_kept() -> Iterator[int | None]:
    """Opening a device makes it torch's current one."""
    index = torch.accelerator.current_device_index() if torch.accelerator.is_available() else None
    try:
        yield index
    finally:
        if index is not None:
            torch.accelerator.set_device_index(index)


def _restoring(
    subjects: Sequence[Subject], tensors: Sequence[Tensor], device: Device
) -> list[Subject]:
    """After each call, they put back the arguments that a first call was seen to change."""
    originals = [(tensor, tensor.detach().clone()) for tensor in tensors if _is_dense(tensor)]
    changed: dict[int, tuple[Tensor, Tensor]] = {}

    def restore(_: object) -> None:
        for tensor, original in changed.values():
            # Through `data`, so that autograd's saved tensors stay valid.
            tensor.data.copy_(original)

    for subject in subjects:
        subject.prepare()
        subject.run()
        device.synchronize()
        changed |= {id(pair[0]): pair for pair in originals if not torch.equal(*map(_bytes, pair))}
        restore(None)
    return [replace(subject, finish=restore) for subject in subjects]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().flatten().clone().view(torch.uint8)
