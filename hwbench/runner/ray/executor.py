"""The executor for an existing Ray cluster. Ray places an actor on each device, and watches it."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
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
from hwbench.plan.user_ops.origins import Origin
from hwbench.plugins.registry import DISABLED_VARIABLE, DISTRIBUTION, registry
from hwbench.results.records import Environment
from hwbench.runner.executor import NodeLost, Pool
from hwbench.runner.placement import Placement
from hwbench.runner.ray.bundles import Bundle, bundle
from hwbench.runner.ray.demands import Demand, Resources, demands_by_pool
from hwbench.runner.ray.node import Node
from hwbench.worker.process import PATIENCE_S, Abandoned, WorkerLost
from hwbench.worker.requests import Answer, Request

PLACEMENT_WAIT_S = 300.0
_CONNECT_S = 10.0
_POLL_S = 0.5
_TIDY_S = 2.0
_OPEN_TRIES = 3


class RayWorker:
    """Passes each request to a worker process on a node."""

    index: int | None = None
    preemptible = True

    def __init__(
        self,
        settings: Settings,
        pool: str,
        demand: Demand,
        bundle_of: Callable[[str | Origin], Bundle],
    ) -> None:
        self._settings, self._pool, self._demand = settings, pool, demand
        self._bundle_of = bundle_of
        self.backend: str | None = None
        self.loaded: dict[str, str] = {}
        self._actor: Any = None
        self._environment: Environment | None = None
        self._sent: set[str | Origin] = set()
        self._placed = self._abandoned = False

    def open(self) -> Environment:
        tries = 0
        while self._environment is None:
            try:
                self._environment = self._opened()
            except NodeLost as lost:
                if (tries := tries + 1) == _OPEN_TRIES:
                    raise UsageError(f"a Ray worker did not start: {lost}") from None
        return self._environment

    def ask(self, request: Request[Answer], timeout: float = PATIENCE_S) -> Answer:
        needed: list[str | Origin] = [name for name in request.loads if is_user_kernel(name)]
        for kernel in [*needed, *filter(None, request.ops.values())]:
            if kernel not in self._sent:
                files = self._bundle_of(kernel)
                self._await(self._actor.receive.remote(files))
                self._sent.add(kernel)
                self.loaded = {**self.loaded, **files.digests()}
        return self._await(self._actor.ask.remote(request, timeout))

    def restart(self) -> None:
        self._await(self._actor.restart.remote())

    def abandon(self) -> None:
        self._abandoned = True

    def close(self) -> None:
        actor, placed = self._actor, self._placed
        self._actor, self._placed, self._environment, self._sent = None, False, None, set()
        if actor is not None:
            if placed:
                # A killed actor would leave its copies of the user's files on the node.
                ray.wait([actor.close.remote()], timeout=_TIDY_S)
            ray.kill(actor)

    def _opened(self) -> Environment:
        resources = dict(self._demand.resources)
        folders = [str(Path.cwd()), str(Path(sys.argv[0]).resolve().parent)]
        actor_class: Any = ray.remote(Node)
        self._actor = actor_class.options(
            num_cpus=resources.pop("CPU", 0), num_gpus=resources.pop("GPU", 0), resources=resources
        ).remote(self._settings, self.backend, folders, os.environ.get(DISABLED_VARIABLE, ""))
        deadline = time.monotonic() + PLACEMENT_WAIT_S
        self._await(self._actor.placed.remote(), lambda: self._require_hope(deadline))
        self._placed = True
        environment: Environment = self._await(self._actor.open.remote(self._demand.resource))
        environment.pool, self.backend = self._pool, environment.backend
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

    def _await(self, promised: Any, while_waiting: Callable[[], None] = lambda: None) -> Any:
        while not self._abandoned:
            try:
                answer = ray.get(promised, timeout=_POLL_S)
            except GetTimeoutError:
                while_waiting()
                continue
            except RayError as error:
                self.close()
                raise NodeLost(_gist(error)) from None
            if isinstance(answer, UsageError | WorkerLost):
                raise answer
            return answer
        raise Abandoned


class RayExecutor:
    def __init__(self, settings: Settings, placement: Placement) -> None:
        self.settings, self.placement = settings, placement
        self.notes: list[str] = []
        self._workers: list[RayWorker] = []
        self._connected_here = False
        # Read once, so that an edit during the run cannot reach some nodes and not others.
        self._bundle_of = cache(bundle)

    def start(self) -> None:
        if not ray.is_initialized():
            _connect(str(self.placement.ray))
            self._connected_here = True

    def pools(self) -> list[Pool]:
        named = self.settings.backend
        accelerator = registry().backend(named).accelerator if named else None
        by_pool = demands_by_pool(_nodes(), self.placement, accelerator, self.settings.simulated)
        groups = [[self._worker(pool, demand) for demand in by_pool[pool]] for pool in by_pool]
        pools, refusals = [], []
        opened = self._open_all([workers[0] for workers in groups])
        for pool, workers, environment in zip(by_pool, groups, opened, strict=True):
            if isinstance(environment, Unavailable):
                workers[0].close()
                refusals.append(f"{pool}: {environment}")
                continue
            for worker in workers:
                worker.backend = environment.backend
            pools.append(Pool(environment, workers))
        # A named backend suits only part of a mixed cluster. With none named, all of it was meant.
        if refusals and not (named and pools):
            raise Unavailable(f"the Ray cluster cannot run this: {'; '.join(refusals)}")
        self.notes += [f"left out {refusal}" for refusal in refusals]
        return self._one_for_each_device(pools) if self.placement.replicate else pools

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        if self._connected_here:
            ray.shutdown()
            self._connected_here = False

    def _worker(self, pool: str, demand: Demand) -> RayWorker:
        self._workers.append(RayWorker(self.settings, pool, demand, self._bundle_of))
        return self._workers[-1]

    def _one_for_each_device(self, pools: Sequence[Pool]) -> list[Pool]:
        workers = [
            worker for worker in self._workers if any(worker in pool.workers for pool in pools)
        ]
        alone = []
        for worker, environment in zip(workers, self._open_all(workers), strict=True):
            if isinstance(environment, Unavailable):
                raise environment
            alone.append(Pool(environment, [worker]))
        return sorted(alone, key=lambda pool: pool.environment.label)

    def _open_all(self, workers: Sequence[RayWorker]) -> list[Environment | Unavailable]:
        def attempt(worker: RayWorker) -> Environment | Unavailable:
            try:
                return worker.open()
            except Unavailable as error:
                return error

        with ThreadPoolExecutor(len(workers)) as threads:
            try:
                return list(threads.map(attempt, workers))
            except BaseException:
                for worker in workers:
                    worker.abandon()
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
