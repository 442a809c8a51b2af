"""hwbench in pytest: device markers, the `backend` fixture, and conformance suites.

Every pytest run loads this, so it imports no torch and probes nothing until a test asks.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import pytest

from hwbench.api.interface import OpenBackend
from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.plugins import opening
from hwbench.plugins.registry import registry

_OUR_MARKERS = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("hwbench")
    group.addoption(
        "--hw-backend", metavar="NAME", help="the backend for unmarked tests; skips others'"
    )
    group.addoption("--hw-mode", choices=("device", "sim"), help="run on a device, or simulate it")
    group.addoption(
        "--hw-require",
        action="append",
        default=[],
        metavar="NAME",
        help="stop with an error unless this backend's device (or `sim`) is present",
    )


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    needs = {name: f"a device of hwbench's {name} backend" for name in registry().backends}
    needs["sim"] = "hwbench's simulator"
    # A project that declares `cuda` itself means something of its own by it.
    declared = {
        line.partition(":")[0].partition("(")[0].strip() for line in config.getini("markers")
    }
    config.stash[_OUR_MARKERS] = [name for name in needs if name not in declared]
    for name in config.stash[_OUR_MARKERS]:
        config.addinivalue_line("markers", f"{name}: needs {needs[name]}")

    try:
        if config.option.hw_backend:
            opening.named_backend(
                Settings(config.option.hw_backend, config.option.hw_mode or "device")
            )
        for name in config.option.hw_require:
            if name != "sim":
                registry().backend(name)
            if reason := _absent(_located(None, "sim") if name == "sim" else Settings(name)):
                raise UsageError(f"--hw-require {name}: {reason}")
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if suite := getattr(metafunc.function, "hwbench_suite", None):
        option = metafunc.config.option
        where = _located(suite.backend or option.hw_backend, suite.mode or option.hw_mode)
        metafunc.parametrize("hwbench_trial", suite.trials(where))


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if reason := _reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    token = opening.DEFAULT_PLACE.set(_place_of(item))
    try:
        return (yield)
    finally:
        opening.DEFAULT_PLACE.reset(token)


@pytest.fixture
def backend(request: pytest.FixtureRequest) -> OpenBackend:
    """The hwbench backend that the test's markers, or else --hw-backend and --hw-mode, choose."""
    place = _place_of(request.node)
    if reason := _absent(place):
        pytest.skip(reason)
    return _opened(place)


@pytest.fixture(scope="session")
def hwbench_workers() -> Iterator[dict[Settings, Any]]:
    """The worker processes that conformance tests share."""
    workers: dict[Settings, Any] = {}
    yield workers
    for worker in workers.values():
        worker.close()


def _marked(item: pytest.Item) -> list[str]:
    ours = item.config.stash[_OUR_MARKERS]
    return [marker.name for marker in item.iter_markers() if marker.name in ours]


def _place_of(item: pytest.Item) -> Settings:
    option, marked = item.config.option, _marked(item)
    backends = [name for name in marked if name != "sim"]
    if len(backends) > 1:
        mode = "sim" if "sim" in marked else option.hw_mode
        backends.sort(key=lambda name: bool(_absent(_located(name, mode))))
    name = backends[0] if backends and option.hw_backend not in backends else option.hw_backend
    if "sim" in marked and not backends and name and not registry().backend(name).targets:
        name = None
    return _located(name, "sim" if "sim" in marked else option.hw_mode)


def _located(name: str | None, mode: str | None) -> Settings:
    if mode == "sim" and name is None:
        name = next((found.name for found in registry().backends.values() if found.targets), None)
    return Settings(name, mode or "device")


def _reason_to_skip(item: pytest.Item) -> str | None:
    if not _marked(item):
        return None
    place, chosen = _place_of(item), item.config.option.hw_backend
    if chosen and place.backend != chosen and place.backend in _marked(item):
        return f"it is for {place.backend}, and --hw-backend is {chosen}"
    return _absent(place)


@cache
def _opened(place: Settings) -> OpenBackend:
    return OpenBackend(place)


@cache
def _absent(place: Settings) -> str | None:
    try:
        _opened(place)
    except UsageError as error:
        return str(error)
    return None
