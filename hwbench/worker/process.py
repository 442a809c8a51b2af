"""The process that touches the device, and the parent's handle on it.

A crash, a sticky device error or a hang ends only the worker. The next request starts another.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from hwbench.core.errors import UsageError, describe
from hwbench.core.settings import Settings
from hwbench.plugins.registry import registry
from hwbench.results.records import Status

_START_TIMEOUT_S = 300.0
# Not multiprocessing's spawn, which would run a user's script again in the child.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "import hwbench.worker.process as w; w.serve(sys.argv[1])"
)


class WorkerLost(Exception):
    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Abandoned(Exception):
    """The run is over, so what the worker was doing has no result."""


class Worker:
    """Calls the methods of a `Bench` in another process."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.folder: Path | None = None
        self.default_variables: dict[str, str] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._ready = self._abandoned = False

    def start(self) -> None:
        """Begin loading, without waiting for it."""
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *sys.path],
                pass_fds=[theirs.fileno()],
                cwd=self.folder,
                env={**self.default_variables, **os.environ},
                stdin=subprocess.PIPE,
                # What a kernel prints stays visible, and out of the table.
                stdout=2,
                # Its own group, so that Ctrl-C reaches only us and `stop` reaches its compilers.
                start_new_session=True,
            )
        self._connection.send(self.settings)
        self._ready = False

    def call(self, method: str, *arguments: Any, timeout: float = _START_TIMEOUT_S) -> Any:
        if self._process is None and not self._abandoned:
            self.start()
        if self._abandoned:
            raise Abandoned
        if not self._ready:
            try:
                self._receive(_START_TIMEOUT_S)
            except (WorkerLost, UsageError) as error:
                self.stop()
                if isinstance(error, UsageError):
                    raise
                raise UsageError(f"the device did not open: {error}") from None
            self._ready = True
        # If it has died meanwhile, receiving finds out how.
        with suppress(ConnectionError):
            self._connection.send((method, arguments))
        return self._receive(timeout)

    def stop(self) -> None:
        if self._process is None:
            return
        process, self._process = self._process, None
        _kill(process)
        process.communicate()
        self._connection.close()

    def abandon(self) -> None:
        """End a `call` that another thread is in, and refuse any more."""
        self._abandoned = True
        if process := self._process:
            _kill(process)

    def _receive(self, timeout: float) -> Any:
        process = self._process
        assert process is not None
        if not self._connection.poll(timeout):
            self.stop()
            raise WorkerLost("timeout", f"no answer in {timeout:g} s")
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            self.stop()
            if self._abandoned:
                raise Abandoned from None
            code = process.returncode
            how = f"exited with status {code}" if code >= 0 else f"was killed by {_signal(-code)}"
            raise WorkerLost("crashed", f"the worker process {how}") from None
        if isinstance(answer, UsageError):
            raise answer
        return answer


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _signal(number: int) -> str:
    names = {known.value: known.name for known in signal.Signals}
    return f"{names.get(number, number)} ({signal.strsignal(number)})"


def serve(descriptor: str) -> None:
    """The worker's main function."""
    connection = Connection(int(descriptor))
    # A child that inherited it would keep it open, and hide this process's death.
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    settings = connection.recv()
    try:
        registry().import_torch()
        from hwbench.worker.bench import Bench

        bench = Bench(settings)
    except Exception as error:
        connection.send(error if isinstance(error, UsageError) else UsageError(describe(error)))
        return
    connection.send(None)
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            try:
                answer = getattr(bench, method)(*arguments)
            except UsageError as error:
                answer = error
            sys.stdout.flush()
            connection.send(answer)


def _end_with_parent() -> None:
    # Standard input closes however the parent ends, even by SIGKILL.
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
