"""Markers that skip a test where its device is absent. Nothing is probed until a test has one."""

from functools import cache

import pytest

from hwbench.errors import UsageError
from hwbench.opening import open_device
from hwbench.plugins import registry
from hwbench.settings import Settings


def pytest_configure(config: pytest.Config) -> None:
    for name in registry().backends:
        config.addinivalue_line("markers", f"{name}: needs a device of hwbench's {name} backend")
    config.addinivalue_line("markers", "sim: needs hwbench's simulator")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        for marker in item.iter_markers():
            # Other projects use markers such as `cuda` too; theirs skip for the same good reason.
            known = marker.name == "sim" or marker.name in registry().backends
            if known and (reason := _absent(marker.name)):
                item.add_marker(pytest.mark.skip(reason=reason))
                break


@cache
def _absent(marker: str) -> str | None:
    simulators = [name for name, backend in registry().backends.items() if backend.targets]
    try:
        open_device(Settings(simulators[0], "sim") if marker == "sim" else Settings(marker))
    except UsageError as error:
        return str(error)
    return None
