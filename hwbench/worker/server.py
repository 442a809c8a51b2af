"""The worker process's main loop."""

import fcntl
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from hwbench.core.errors import UsageError, describe
from hwbench.core.phases import KERNEL_OUTCOMES, Phase, phase
from hwbench.plugins.loaded_files import loaded_files
from hwbench.plugins.registry import registry
from hwbench.worker.requests import Reply


def serve(descriptor: str) -> None:
    connection = Connection(int(descriptor))
    # A child that inherited it would keep it open, and hide this process's death.
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)
    _end_with_parent()
    registry().import_torch()
    # Only now, since it imports torch.
    from hwbench.worker.handler import Handler

    handler = Handler()
    with suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv()
            try:
                with phase(Phase.PLAN, passing=UsageError):
                    answer = handler.answer(request)
            except UsageError as error:
                answer = error
            except KERNEL_OUTCOMES as error:
                answer = UsageError(describe(error))
            sys.stdout.flush()
            connection.send(Reply(answer, loaded_files().take_fresh()))


def _end_with_parent() -> None:
    """Standard input closes however the parent ends, and Linux then kills our whole group.

    A thread could not do it while a kernel hangs in native code, which holds Python's lock.
    """
    fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)
