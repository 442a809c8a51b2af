"""Names in torch that a user's file has bound to its own code, as kernel libraries' patchers do."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

_INHERITED = object()


class Patches:
    """They hold inside `in_place`. Outside it a reference would call the kernel that it judges."""

    def __init__(self, bound: dict[tuple[Any, str], Any]) -> None:
        self.bound = bound

    @contextmanager
    def in_place(self) -> Iterator[None]:
        outside = {owner: vars(owner).copy() for owner in _owners()}
        _bind(self.bound)
        try:
            yield
        finally:
            self.bound = {
                (owner, name): value
                for owner, before in outside.items()
                if not _same(vars(owner).copy(), before)
                for name, value in vars(owner).items()
                if value is not before.get(name) and (name in before or _hides(owner, name))
            }
            _bind({(owner, n): outside[owner].get(n, _INHERITED) for owner, n in self.bound})


@cache
def _owners() -> list[Any]:
    nn = torch.nn
    modules = [torch, nn, nn.functional, torch.linalg, torch.special, torch.fft]
    layers = (c for c in vars(nn).values() if isinstance(c, type) and issubclass(c, nn.Module))
    # torch's compiler patches nn.Module itself, and expects that to last.
    return [*modules, torch.Tensor, *(layer for layer in layers if layer is not nn.Module)]


def _same(now: dict[str, Any], before: dict[str, Any]) -> bool:
    """Quickly, since dictionaries compare by identity first. A tensor among them may refuse."""
    try:
        return now == before
    except (RuntimeError, ValueError):
        return False


def _hides(owner: Any, name: str) -> bool:
    """A new name changes nothing, unless it hides one that a class inherits."""
    return isinstance(owner, type) and any(hasattr(base, name) for base in owner.__bases__)


def _bind(names: dict[tuple[Any, str], Any]) -> None:
    for (owner, name), value in names.items():
        if value is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
