"""Changes to other libraries that last only while a kernel is simulated."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any


@contextmanager
def restored(*owners: Any) -> Iterator[None]:
    before = [dict(vars(owner)) for owner in owners]
    try:
        yield
    finally:
        for owner, attributes in zip(owners, before, strict=True):
            for name, value in list(vars(owner).items()):
                if name not in attributes:
                    delattr(owner, name)
                elif value is not attributes[name]:
                    setattr(owner, name, attributes[name])


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original function before its own arguments."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))


class ImportedNames(ExitStack):
    """After `from module import name`, a patch to the module has to reach the copy as well."""

    def __init__(self, modules: Sequence[ModuleType]) -> None:
        super().__init__()
        self._sources = {
            id(value): (module, name, value)
            for module in reversed(modules)
            for name, value in vars(module).items()
            if callable(value)
        }
        self._modules = modules
        self._replaced: dict[tuple[int, str], Any] = {}
        self._followed = {id(vars(module)) for module in modules}

    def follow_patches(self, namespace: dict[str, Any]) -> None:
        if id(namespace) in self._followed:
            return
        self._followed.add(id(namespace))
        for alias, value in list(namespace.items()):
            if id(value) in self._sources:
                module, name, _ = self._sources[id(value)]
                self._replaced[id(namespace), alias] = value
                namespace[alias] = getattr(module, name)
                self.callback(namespace.__setitem__, alias, value)

    def origin(self, namespace: dict[str, Any], alias: str) -> tuple[str, str] | None:
        """The module and the name that it was taken from, whether before the patches or since."""
        value = self._replaced.get((id(namespace), alias), namespace[alias])
        if id(value) in self._sources:
            module, name, _ = self._sources[id(value)]
            return module.__name__, name
        if inspect.isfunction(value) or isinstance(value, partial):
            for module in self._modules:
                for name in (name for name, member in vars(module).items() if member is value):
                    return module.__name__, name
        return None
