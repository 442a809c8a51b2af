"""What runs on a Ray node: an actor that keeps a worker process, as a local run does.

The kernel runs in that process, so its crash is a result, and never a lost actor.
"""

import os
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import ray

from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.plan.steps import Step
from hwbench.plugins.registry import DISABLED_VARIABLE
from hwbench.results.records import BAD_STATUSES, Environment, Result
from hwbench.runner.executor import killed_from_outside
from hwbench.runner.sources import Bundle
from hwbench.runner.steps import Runner


class Node:
    def __init__(
        self, settings: Settings, users_folders: Sequence[str], disabled_plugins: str
    ) -> None:
        """`users_folders` are the user's current folder and that of their script."""
        os.environ[DISABLED_VARIABLE] = disabled_plugins
        # Ray puts them on the path, where this node's own stale files would beat the copies.
        unwanted = set(users_folders) - {str(Path(__file__).parents[3])}
        sys.path[:] = [folder for folder in sys.path if folder not in unwanted]
        self._copies = TemporaryDirectory(prefix="hwbench-")
        self._runner = Runner(settings)
        self._runner.worker.folder = self._copy_of(users_folders[0])
        self._runner.worker.folder.mkdir(parents=True, exist_ok=True)

    def answer(self, method: str, *arguments: object) -> object:
        """A `UsageError` is returned: Ray would wrap a raised one in its traceback."""
        try:
            return getattr(self, method)(*arguments)
        except UsageError as error:
            return type(error)(str(error).replace(self._copies.name, ""))

    def placed(self) -> None:
        """Answers as soon as Ray has found the actor a place."""

    def environment(self, resource: str) -> Environment:
        environment = self._runner.environment()
        # The worker sees only the device that Ray gave it, as number 0.
        given = ray.get_runtime_context().get_accelerator_ids().get(resource)
        if given:
            environment.device_index = _index_of(given[0])
        return environment

    def receive(self, bundle: Bundle) -> None:
        for path, contents in bundle.files.items():
            copy = self._copy_of(path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(contents)
        if bundle.located.startswith("/"):
            self._runner.moved[bundle.kernel] = self._copies.name + bundle.located

    def ops_implemented(self, kernel: str, candidates: Sequence[str], chosen: bool) -> list[str]:
        return self._runner.ops_implemented(kernel, candidates, chosen)

    def results(self, step: Step) -> list[Result]:
        results = list(self._runner.results(step))
        if any(map(killed_from_outside, results)):
            # If the kernel brought it on, it will do so again.
            results = list(map(_of_two_tries, results, list(self._runner.results(step))))
        for result in results:
            if result.diagnosis and result.diagnosis.traceback:
                result.diagnosis.traceback = result.diagnosis.traceback.replace(
                    self._copies.name, ""
                )
        return results

    def close(self) -> None:
        self._runner.close()
        self._copies.cleanup()

    def _copy_of(self, absolute_path: str) -> Path:
        return Path(self._copies.name + absolute_path)


def _of_two_tries(first: Result, second: Result) -> Result:
    """A second try must not wipe out a fault that shows only sometimes."""
    if not killed_from_outside(first):
        return first if first.status in BAD_STATUSES else second
    second.notes.append(f"tried twice: at first, {first.reason}")
    return second


def _index_of(device_id: str) -> int:
    """Ray passes on the ids that its node was started with, which may be UUIDs."""
    return int(device_id) if device_id.isdecimal() else zlib.crc32(device_id.encode())
