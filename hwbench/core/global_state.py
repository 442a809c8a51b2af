"""The process-wide settings by which one kernel could change another's answer, or the judge's."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

# How to read a setting, and how to write it.
Access = tuple[Callable[[], Any], Callable[[Any], object]]

# Parents come before their children, which inherit from them.
_FLOAT32_PRECISIONS = (
    *("backends", "backends.cudnn", "backends.cudnn.conv", "backends.cudnn.rnn"),
    *("backends.cuda.matmul", "backends.mkldnn", "backends.mkldnn.matmul"),
    *("backends.mkldnn.conv", "backends.mkldnn.rnn"),
)
_FLAGS = (
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_accumulation",
    *("backends.cudnn.enabled", "backends.cudnn.benchmark", "backends.cudnn.deterministic"),
    "backends.mkldnn.enabled",
)


class GlobalState:
    """What one piece of code has changed. It holds inside `in_place`, and nowhere else."""

    def __init__(self, torch_device: str) -> None:
        self._settings = _settings(torch.device(torch_device).type)
        self.changes: dict[str, Any] = {}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        outside = self._read()
        self._write(self.changes)
        try:
            yield
        finally:
            self.changes = {n: value for n, value in self._read().items() if value != outside[n]}
            self._write({name: outside[name] for name in self.changes})

    def _read(self) -> dict[str, Any]:
        return {name: read() for name, (read, _) in self._settings.items()}

    def _write(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._settings[name][1](value)


@cache
def _settings(device_kind: str) -> dict[str, Access]:
    settings: dict[str, Access] = {
        "folder": (_folder, os.chdir),
        "environment": (_environment, _set_environment),
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "device": (_default_device, torch.set_default_device),
        "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "subnormals": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        "determinism": (
            torch.are_deterministic_algorithms_enabled,
            torch.use_deterministic_algorithms,
        ),
        "float32 precision": (_precisions, _set_precisions),
        **{flag: _attribute(flag) for flag in _FLAGS},
    }
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        names = f"{kernel}_sdp_enabled", f"enable_{kernel}_sdp"
        settings[f"{kernel} attention"] = attrgetter(*names)(torch.backends.cuda)
    for kind in filter(torch.amp.is_autocast_available, {"cpu", device_kind}):
        settings[f"autocast on {kind}"] = (
            partial(torch.is_autocast_enabled, kind),
            partial(torch.set_autocast_enabled, kind),
        )
        settings[f"autocast dtype on {kind}"] = (
            partial(torch.get_autocast_dtype, kind),
            partial(torch.set_autocast_dtype, kind),
        )
    return settings


def _attribute(path: str) -> Access:
    owner, _, name = path.rpartition(".")
    return partial(attrgetter(path), torch), partial(setattr, attrgetter(owner)(torch), name)


def _folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        # The kernel worked in a temporary folder, and has removed it.
        return Path("/")


def _environment() -> dict[bytes, bytes]:
    # This runs around every call, and the mapping's own `copy` takes a hundred times as long.
    return dict(vars(os.environb)["_data"])


def _set_environment(variables: dict[bytes, bytes]) -> None:
    for name in os.environb.keys() - variables.keys():
        del os.environb[name]
    os.environb.update(variables.items() - os.environb.items())


def _default_device() -> torch.device | None:
    # `get_default_device` cannot tell "cpu" from none, and would open an accelerator to answer.
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and context.device


@cache
def _precision_access() -> list[Access]:
    """torch has two interfaces. The older goes first, since setting it also sets the newer."""
    access = [
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        _attribute("backends.cudnn.allow_tf32"),
    ]
    if hasattr(torch.backends, "fp32_precision"):
        access += [_attribute(f"{owner}.fp32_precision") for owner in _FLOAT32_PRECISIONS]
    return access


def _precisions() -> list[Any]:
    values: list[Any] = [None] * len(_precision_access())
    for at, (read, _) in enumerate(_precision_access()):
        # The older interface refuses to answer once the newer has been used.
        with suppress(RuntimeError):
            values[at] = read()
    return values


def _set_precisions(values: list[Any]) -> None:
    for (_, write), value in zip(_precision_access(), values, strict=True):
        if value is not None:
            write(value)
