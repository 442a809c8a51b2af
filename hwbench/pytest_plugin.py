"""hwbench in pytest: device markers, the `backend` fixture, and conformance suites.

Every pytest run loads this, so it imports no torch and probes nothing until a test asks.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

import pytest

from hwbench.api.interface import OpenBackend
from hwbench.api.pytest_reports import PytestReports
from hwbench.api.watching import WATCH, Watch
from hwbench.core.errors import UsageError, unknown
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
        "--hw-target", metavar="CHIP", help="the chip for its backend's simulated tests"
    )
    group.addoption(
        "--hw-known-failures",
        action="append",
        default=[],
        metavar="FILE",
        help="the cases that are expected to fail, which then show as xfailed",
    )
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

    config.pluginmanager.register(PytestReports(), "hwbench-reports")
    option = config.option
    try:
        if option.hw_backend:
            opening.named_backend(Settings(option.hw_backend, option.hw_mode or "device"))
        if option.hw_target and not _located(option.hw_backend, "sim", option.hw_target).target:
            backends = (
                b for b in registry().backends.values() if option.hw_backend in (None, b.name)
            )
            raise unknown("target", option.hw_target, (t for b in backends for t in b.targets))
        if option.hw_known_failures:
            from hwbench.plan.known_failures import KnownFailures

            KnownFailures(option.hw_known_failures)
        for name in option.hw_require:
            if name != "sim":
                registry().backend(name)
            place = _located(None, "sim", option.hw_target) if name == "sim" else Settings(name)
            if reason := _absent(place):
                raise UsageError(f"--hw-require {name}: {reason}")
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if suite := getattr(metafunc.function, "hwbench_suite", None):
        option = metafunc.config.option
        name, mode = suite.backend or option.hw_backend, suite.mode or option.hw_mode
        where = _located(name, mode, suite.target or option.hw_target)
        metafunc.parametrize("hwbench_trial", suite.trials(where, _known_failures(metafunc.config)))


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if reason := _reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    token = opening.DEFAULT_PLACE.set(_place_of(item))
    watching = WATCH.set(Watch(_known_failures(item.config)))
    try:
        return (yield)
    finally:
        WATCH.reset(watching)
        opening.DEFAULT_PLACE.reset(token)


@pytest.fixture
def backend(request: pytest.FixtureRequest) -> OpenBackend:
    """The hwbench backend that the test's markers, or else the --hw options, choose."""
    place = _place_of(request.node)
    if reason := _absent(place):
        pytest.skip(reason)
    opened = _opened(place)
    if watch := WATCH.get():
        watch.devices[opened.name, opened.mode, opened._device.name] = None
    return opened


@pytest.fixture(scope="session")
def hwbench_workers() -> Iterator[dict[Settings, Any]]:
    """The worker processes that conformance tests share."""
    workers: dict[Settings, Any] = {}
    yield workers
    for worker in workers.values():
        worker.close()


def _known_failures(config: pytest.Config) -> list[str]:
    """By absolute paths, since a test may change the current folder."""
    files = map(os.path.expanduser, config.option.hw_known_failures)
    return [str(config.invocation_params.dir / file) for file in files]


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
    return _located(name, "sim" if "sim" in marked else option.hw_mode, option.hw_target)


def _located(name: str | None, mode: str | None, target: str | None = None) -> Settings:
    """A target applies to the backend that has it, and any other keeps its default."""
    if mode != "sim":
        return Settings(name, mode or "device")
    simulators = [b for b in registry().backends.values() if b.targets and name in (None, b.name)]
    for found in simulators:
        if target and target.lower() in map(str.lower, found.targets):
            return Settings(found.name, mode, target)
    return Settings(simulators[0].name if simulators else name, mode)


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
