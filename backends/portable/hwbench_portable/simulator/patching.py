"""Changes to other libraries that last only while a kernel is simulated."""

from collections.abc import Iterator
from contextlib import contextmanager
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
