"""Starts hwbench's processes as forks of one that has imported torch, which saves seconds each.

During a test, `sys.executable` is `stand_in.py`. Asked for the hwbench command, a worker or pytest,
it hands its arguments, folder, variables and open files to `server.py`, and ends as the fork does.
So it does for a script that follows `--fork`. Asked for anything else, it becomes the real Python.
None of hwbench is imported ahead.

A fork is not its caller's child. So mark a test `cold_start` if it is about the process tree, or
about what hwbench imports.
"""

import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from shlex import join
from tempfile import TemporaryDirectory

HERE = Path(__file__).parent


def shell_script(path, *command):
    """One that runs the command, with any further arguments."""
    path.write_text(f'#!/bin/sh\nexec {join(map(str, command))} "$@"\n')
    path.chmod(0o755)


@contextmanager
def warm_python(real, variables):
    """The path of an executable that behaves as the `real` Python does."""
    # A socket's path must be shorter than pytest's folders may be.
    with TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address, python = f"{folder}/socket", Path(folder, "warm-python")
        listener.bind(address)
        listener.listen()
        shell_script(python, real, "-IS", HERE / "stand_in.py", address)
        with subprocess.Popen(
            [real, "-P", HERE / "server.py", str(listener.fileno()), python],
            pass_fds=[listener.fileno()],
            env=variables,
            stdin=subprocess.PIPE,
            start_new_session=True,
        ):
            # So that a stand-in fails, and does not wait, if the server has died.
            listener.close()
            yield python
