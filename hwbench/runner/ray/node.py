"""What runs on a Ray node: an actor that keeps a worker process, as a local run does.

The kernel runs in that process, so its crash is a result, and never a lost actor. Our errors are
returned, since Ray would wrap a raised one in its own.
"""

import os
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import ray

from hwbench.core.errors import UsageError
from hwbench.core.phases import PhaseError
from hwbench.core.settings import Settings
from hwbench.plugins.registry import DISABLED_VARIABLE
from hwbench.results.records import Environment, Result
from hwbench.runner.ray.bundles import Bundle
from hwbench.worker.process import WorkerLost, WorkerProcess
from hwbench.worker.requests import Answer, Request


class Node:
    def __init__(
        self,
        settings: Settings,
        backend: str | None,
        users_folders: Sequence[str],
        disabled_plugins: str,
    ) -> None:
        """`users_folders` are the user's current folder and that of their script."""
        os.environ[DISABLED_VARIABLE] = disabled_plugins
        # Ray puts them on the path, where this node's own stale files would beat the copies.
        unwanted = set(users_folders) - {str(Path(__file__).parents[3])}
        sys.path[:] = [folder for folder in sys.path if folder not in unwanted]
        self._copies = TemporaryDirectory(prefix="hwbench-")
        self._worker = WorkerProcess(settings, backend)
        self._worker.root = Path(self._copies.name)
        self._worker.folder = self._copy_of(users_folders[0])
        self._worker.folder.mkdir(parents=True, exist_ok=True)

    def placed(self) -> None:
        """Answers as soon as Ray has found the actor a place."""

    def open(self, resource: str) -> Environment | UsageError:
        try:
            environment = self._worker.open()
        except UsageError as error:
            return error
        # The worker sees only the device that Ray gave it, as number 0.
        if given := ray.get_runtime_context().get_accelerator_ids().get(resource):
            environment.device_index = _index_of(given[0])
        return environment

    def receive(self, bundle: Bundle) -> None:
        for path, contents in bundle.files.items():
            copy = self._copy_of(path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(contents)
        if bundle.located.startswith("/"):
            self._worker.moved[bundle.kernel] = self._copies.name + bundle.located

    def ask(self, request: Request[Answer], timeout: float) -> Answer | UsageError | WorkerLost:
        try:
            answer = self._worker.ask(request, timeout)
        except (WorkerLost, PhaseError) as error:
            return error
        except UsageError as error:
            return type(error)(self._as_at_home(str(error)))
        for result in answer if isinstance(answer, list) else ():
            if isinstance(result, Result) and result.diagnosis and result.diagnosis.traceback:
                result.diagnosis.traceback = self._as_at_home(result.diagnosis.traceback)
        return answer

    def restart(self) -> None:
        self._worker.restart()

    def close(self) -> None:
        self._worker.close()
        self._copies.cleanup()

    def _copy_of(self, absolute_path: str) -> Path:
        return Path(self._copies.name + absolute_path)

    def _as_at_home(self, text: str) -> str:
        return text.replace(self._copies.name, "")


def _index_of(device_id: str) -> int:
    """Ray passes on the ids that its node was started with, which may be UUIDs."""
    return int(device_id) if device_id.isdecimal() else zlib.crc32(device_id.encode())
