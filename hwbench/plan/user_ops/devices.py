"""Runs a user's torch code on the device and under the seed that hwbench chooses."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary


class OnDevice(TorchFunctionMode):
    """Whichever device the code names, its tensors are made on this one."""

    def __init__(self, device: str | torch.device, by_default: bool = True) -> None:
        """Without `by_default`, a tensor for which no device is named is moved only once used."""
        super().__init__()
        self.device, self._by_default = torch.device(device), by_default
        self.named: set[str] = set()
        """The kinds of device that the code asked for, or would have had by default."""
        self._moved = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.cuda:
            func, args, kwargs = Tensor.to, (args[0], func.__name__), {}
        if func is Tensor.to:
            if len(args) > 1 and isinstance(args[1], str | torch.device | int):
                args = (args[0], self._instead_of(args[1]), *args[2:])
        elif self.device.type != "cpu":
            args, kwargs = self._together((args, kwargs))
        if kwargs.get("device") is not None:
            kwargs["device"] = self._instead_of(kwargs["device"])
        elif self._by_default and func in _device_constructors():
            kwargs["device"] = self._instead_of("cpu")
        return func(*args, **kwargs)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _instead_of(self, device: str | torch.device | int) -> torch.device:
        kind = "an index" if isinstance(device, int) else str(device).partition(":")[0]
        self.named |= {kind} - {"meta"}
        return self.device

    def _together(self, given: Any) -> Any:
        """A global constant has to join the tensors that it is used with."""
        kinds = {leaf.device.type for leaf in tree_leaves(given) if isinstance(leaf, Tensor)}
        return tree_map_only(Tensor, self._here, given) if len(kinds) > 1 else given

    def _here(self, tensor: Tensor) -> Tensor:
        """Each is copied once, so that a timed call does not pay for it."""
        if tensor.device.type == self.device.type or (tensor.is_cpu and not tensor.dim()):
            return tensor
        if self._moved.get(tensor, (None,))[0] != tensor._version:
            self._moved[tensor] = tensor._version, tensor.to(self._instead_of(tensor.device))
        return self._moved[tensor][1]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """torch's, NumPy's and Python's generators on the host. They carry on afterwards as before."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
