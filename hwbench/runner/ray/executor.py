"""The devices of an existing Ray cluster. Ray places one actor on each, and watches over it."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import GetTimeoutError, RayError

from hwbench.core.backend import is_user_kernel
from hwbench.core.errors import Unavailable, UsageError, describe
from hwbench.core.settings import Settings
from hwbench.plan.steps import Step
from hwbench.plugins.registry import DISABLED_VARIABLE, DISTRIBUTION, registry
from hwbench.results.records import Environment, Result
from hwbench.runner.executor import LaneLost, Team
from hwbench.runner.placement import Placement
from hwbench.runner.ray.demands import Demand, Resources, pools
from hwbench.runner.ray.node import Node
from hwbench.runner.sources import Bundle, bundle
from hwbench.worker.process import Abandoned

PLACEMENT_WAIT_S = 300.0
_CONNECT_S = 10.0
_POLL_S = 0.5
_TIDY_S = 2.0
_OPEN_TRIES = 3


class RayLane:
    def __init__(
        self, settings: Settings, pool: str, demand: Demand, bundle_of: Callable[[str], Bundle]
    ) -> None:
        self.settings, self._pool, self._demand, self._bundle_of = settings, pool, demand, bundle_of
        self._actor: Any = None
        self._environment: Environment | None = None
        self._sent: set[str] = set()
        self._placed = self._abandoned = False

    def open(self) -> Environment:
        tries = 0
        while self._environment is None:
            try:
                self._environment = self._opened()
            except LaneLost as lost:
                if (tries := tries + 1) == _OPEN_TRIES:
                    raise UsageError(f"a Ray worker did not start: {lost}") from None
        return self._environment

    def ops_implemented(self, kernel: str, candidates: Sequence[str], chosen: bool) -> list[str]:
        try:
            self._send([kernel])
            return self._ask("ops_implemented", kernel, candidates, chosen)
        except LaneLost as lost:
            raise UsageError(f"a Ray worker was lost while it imported {kernel}: {lost}") from None

    def results(self, step: Step) -> Iterator[Result]:
        self._send(step.kernels)
        yield from self._ask("results", step)

    def abandon(self) -> None:
        self._abandoned = True

    def close(self) -> None:
        actor, placed = self._actor, self._placed
        self._actor, self._placed, self._environment, self._sent = None, False, None, set()
        if actor is not None:
            if placed:
                # A killed actor would leave its copies of the user's files on the node.
                ray.wait([actor.answer.remote("close")], timeout=_TIDY_S)
            ray.kill(actor)

    def _opened(self) -> Environment:
        resources = dict(self._demand.resources)
        folders = [str(Path.cwd()), str(Path(sys.argv[0]).resolve().parent)]
        actor_class: Any = ray.remote(Node)
        self._actor = actor_class.options(
            num_cpus=resources.pop("CPU", 0), num_gpus=resources.pop("GPU", 0), resources=resources
        ).remote(self.settings, folders, os.environ.get(DISABLED_VARIABLE, ""))
        deadline = time.monotonic() + PLACEMENT_WAIT_S
        self._ask("placed", while_waiting=lambda: self._require_hope(deadline))
        self._placed = True
        environment: Environment = self._ask("environment", self._demand.resource)
        environment.pool = self._pool
        theirs, ours = environment.versions["hwbench"], version(DISTRIBUTION)
        if theirs != ours:
            raise UsageError(f"{environment.host} has hwbench {theirs}, and this is {ours}")
        if (
            self._demand.resource != "CPU"
            and not registry().backend(environment.backend).accelerator
        ):
            raise UsageError(
                f"Ray gave {environment.host} a {self._pool}, but no backend there opens it: "
                "`hwbench doctor` on that node says why"
            )
        return environment

    def _require_hope(self, deadline: float) -> None:
        """Ray itself would wait for ever for a node that may be added."""
        if not any(map(self._demand.fits, _nodes())):
            raise UsageError(f"no node of the Ray cluster has {self._demand} any longer")
        if time.monotonic() > deadline:
            raise UsageError(f"no node had {self._demand} free within {PLACEMENT_WAIT_S:g} s")

    def _send(self, kernels: Sequence[str]) -> None:
        for kernel in filter(is_user_kernel, kernels):
            if kernel not in self._sent:
                self._ask("receive", self._bundle_of(kernel))
                self._sent.add(kernel)

    def _ask(
        self, method: str, *arguments: object, while_waiting: Callable[[], None] = lambda: None
    ) -> Any:
        promised = self._actor.answer.remote(method, *arguments)
        while not self._abandoned:
            try:
                answer = ray.get(promised, timeout=_POLL_S)
            except GetTimeoutError:
                while_waiting()
                continue
            except RayError as error:
                self.close()
                raise LaneLost(_gist(error)) from None
            if isinstance(answer, UsageError):
                raise answer
            return answer
        raise Abandoned


class Cluster:
    def __init__(self, settings: Settings, placement: Placement) -> None:
        self.settings, self.placement = settings, placement
        self.notes: list[str] = []
        self._lanes: list[RayLane] = []
        self._connected_here = False
        # Read once, so that an edit during the run cannot reach some nodes and not others.
        self._bundle_of = cache(bundle)

    def start(self) -> None:
        if not ray.is_initialized():
            _connect(str(self.placement.ray))
            self._connected_here = True

    def teams(self) -> list[Team]:
        named = self.settings.backend
        accelerator = registry().backend(named).accelerator if named else None
        by_pool = pools(_nodes(), self.placement, accelerator, self.settings.simulated)
        groups = [[self._lane(pool, demand) for demand in by_pool[pool]] for pool in by_pool]
        teams, refusals = [], []
        opened = self._open_all([lanes[0] for lanes in groups])
        for pool, lanes, environment in zip(by_pool, groups, opened, strict=True):
            if isinstance(environment, Unavailable):
                lanes[0].close()
                refusals.append(f"{pool}: {environment}")
                continue
            for lane in lanes:
                lane.settings = replace(lane.settings, backend=environment.backend)
            teams.append(Team(environment, lanes))
        # A named backend suits only part of a mixed fleet. With none named, all of it was meant.
        if refusals and not (named and teams):
            raise Unavailable(f"the Ray cluster cannot run this: {'; '.join(refusals)}")
        self.notes += [f"left out {refusal}" for refusal in refusals]
        return self._one_for_each_device(teams) if self.placement.replicate else teams

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()
        if self._connected_here:
            ray.shutdown()
            self._connected_here = False

    def _lane(self, pool: str, demand: Demand) -> RayLane:
        self._lanes.append(RayLane(self.settings, pool, demand, self._bundle_of))
        return self._lanes[-1]

    def _one_for_each_device(self, teams: Sequence[Team]) -> list[Team]:
        lanes = [lane for lane in self._lanes if any(lane in team.lanes for team in teams)]
        alone = []
        for lane, environment in zip(lanes, self._open_all(lanes), strict=True):
            if isinstance(environment, Unavailable):
                raise environment
            alone.append(Team(environment, [lane]))
        return sorted(alone, key=lambda team: team.environment.label)

    def _open_all(self, lanes: Sequence[RayLane]) -> list[Environment | Unavailable]:
        def attempt(lane: RayLane) -> Environment | Unavailable:
            try:
                return lane.open()
            except Unavailable as error:
                return error

        with ThreadPoolExecutor(len(lanes)) as threads:
            try:
                return list(threads.map(attempt, lanes))
            except BaseException:
                for lane in lanes:
                    lane.abandon()
                raise


def _nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _connect(address: str) -> None:
    if address != "auto":
        _require_listener(address)
    on_main_thread = threading.current_thread() is threading.main_thread()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise UsageError(f"cannot join the Ray cluster at {address}: {describe(error)}") from None
    finally:
        # Ray's own handler exits without the finished results.
        if on_main_thread:
            signal.signal(signal.SIGTERM, on_sigterm)


def _require_listener(address: str) -> None:
    """Ray tries a wrong address for minutes, and takes some words as orders to start a cluster."""
    place = None
    with suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"//{address}")
        place = (parts.hostname, parts.port) if parts.hostname and parts.port else None
    if place is None:
        raise UsageError(f"--ray takes HOST:PORT, ray://HOST:PORT or auto, not {address!r}")
    try:
        socket.create_connection(place, _CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"no Ray cluster answers at {address}: {error}") from None


def _gist(error: RayError) -> str:
    """Ray's messages run to many lines, and end with the cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[-1][:300] if lines else type(error).__name__
