"""The parent's handle on a worker process.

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

from hwbench.core.backend import is_user_kernel
from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.results.records import Environment, Status
from hwbench.worker.requests import Answer, Open, Relocate, Reply, Request

PATIENCE_S = 300.0
"""For all that is not a kernel's own time: opening a device, compiling, saving."""
_GRACE_S = 2.0
# Not multiprocessing's spawn, which would run a user's script again in the child.
_BOOT = """import sys
sys.path[:] = sys.argv[2:]
from hwbench.worker.server import serve
serve(sys.argv[1])"""


class WorkerLost(Exception):
    def __init__(self, status: Status, reason: str, from_outside: bool = False) -> None:
        """`from_outside`: by a signal with which a machine or a job scheduler ends processes."""
        super().__init__(status, reason, from_outside)
        self.status, self.reason, self.from_outside = status, reason, from_outside

    def __str__(self) -> str:
        return self.reason


class Abandoned(Exception):
    """The run is over, so what the worker was doing has no result."""


class WorkerProcess:
    preemptible = False

    def __init__(
        self, settings: Settings, backend: str | None = None, index: int | None = None
    ) -> None:
        self.settings, self.backend, self.index = settings, backend, index
        self.loaded: dict[str, str] = {}
        self.folder: Path | None = None
        self.default_variables: dict[str, str] = {}
        self.root: Path | None = None
        """Where another machine's files are copied to, if the user's are on one."""
        self.moved: dict[str, str] = {}
        """The user's kernels that were copied here from another machine, and where to."""
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection
        self._environment: Environment | None = None
        self._user_kernels: set[str] = set()
        self._abandoned = threading.Event()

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
                # Its own group, so that Ctrl-C reaches only us and `restart` reaches its compilers.
                start_new_session=True,
            )
        self._connection.send(Open(self.settings, self.backend, self.index))

    def open(self) -> Environment:
        if self._process is None and not self._abandoned.is_set():
            self.start()
        if self._abandoned.is_set():
            raise Abandoned
        if self._environment is None:
            try:
                environment: Environment = self._receive(PATIENCE_S)
            except WorkerLost as lost:
                raise UsageError(f"the device did not open: {lost}") from None
            except UsageError:
                self.close()
                raise
            # A replacement must open the same backend, whatever state the device is in.
            self._environment, self.backend = environment, environment.backend
        return self._environment

    def ask(self, request: Request[Answer], timeout: float = PATIENCE_S) -> Answer:
        wanted = set(filter(is_user_kernel, request.loads))
        # What a kernel does to its process, such as registering an operator, cannot all be undone.
        if wanted and not self._user_kernels <= wanted:
            self.restart()
        self.open()
        if self.root and (wanted - self._user_kernels or any(request.ops.values())):
            self._exchange(Relocate(self.moved, self.root), PATIENCE_S)
        self._user_kernels |= wanted
        return self._exchange(request, timeout)

    def restart(self) -> None:
        """End the process. The next request gets a new one."""
        process, self._process = self._process, None
        self._environment, self._user_kernels = None, set()
        if process:
            _kill(process)
            process.communicate()
            self._connection.close()

    close = restart

    def abandon(self) -> None:
        """End a request that another thread is waiting on, and refuse any more."""
        self._abandoned.set()
        if process := self._process:
            _kill(process)

    def _exchange(self, request: Request[Answer], timeout: float) -> Answer:
        # If it has died meanwhile, receiving finds out how.
        with suppress(ConnectionError):
            self._connection.send(request)
        return self._receive(timeout)

    def _receive(self, timeout: float) -> Answer:  # type: ignore[type-var]
        if not self._connection.poll(timeout):
            self.restart()
            raise WorkerLost("timeout", f"no answer in {timeout:g} s")
        try:
            reply: Reply[Answer] = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        # The first digest stays: a file that has changed since then makes the run stale.
        self.loaded = {**reply.loaded, **self.loaded}
        if isinstance(reply.answer, UsageError):
            raise reply.answer
        return reply.answer

    def _death(self) -> Exception:
        process = self._process
        assert process is not None
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        self.restart()
        code = process.returncode
        from_outside = -code in (signal.SIGKILL, signal.SIGTERM)
        # If the whole job is being ended, and the worker only went first, this is no crash.
        if self._abandoned.wait(_GRACE_S * from_outside):
            return Abandoned()
        how = f"exited with status {code}" if code >= 0 else f"was killed by {_signal(-code)}"
        return WorkerLost("crashed", f"the worker process {how}", from_outside)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _signal(number: int) -> str:
    names = {known.value: known.name for known in signal.Signals}
    return f"{names.get(number, number)} ({signal.strsignal(number)})"
