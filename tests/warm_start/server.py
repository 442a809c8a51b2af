"""Imports the slow libraries at the first request, and forks for each. It ends with its stdin."""

import atexit
import fcntl
import gc
import json
import os
import runpy
import signal
import site
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from select import select

LIBRARIES = ("torch._dynamo", "triton", "gguf", "pydantic.main", "rich.console", "typer", "yaml")
# Python, the loader or those libraries read such variables only as they start.
READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "OMP_NUM_", "TORCH_", "TRITON_INTERPRET")
READ_LATER = {"PYTHONPATH", "PYTHONBREAKPOINT"}
VARIABLES = dict(os.environ)
MOST_FILES = 64
PACKAGES = Path(site.getsitepackages()[0])
PATH_FILES = set(PACKAGES.glob("*.pth"))


@cache
def import_libraries():
    gc.disable()
    for name in LIBRARIES:
        if find_spec(name):
            import_module(name)
    # A collection in a fork would copy every page that holds an object.
    gc.freeze()
    gc.enable()


def python_path(variables):
    return [folder for folder in variables.get("PYTHONPATH", "").split(os.pathsep) if folder]


def starts_alike(folder, variables):
    """Whether a new Python would import the same libraries, in the same way."""
    changed = {name for name, _ in variables.items() ^ VARIABLES.items()} - READ_LATER
    added = [folder, *set(python_path(variables)) - set(python_path(VARIABLES))]
    found = (path for place in added for path in Path(folder, place).glob("*"))
    # A folder with no __init__.py, or a file of data, hides no installed module.
    modules = {p.stem for p in found if p.suffix == ".py" or (p / "__init__.py").exists()}
    extensions = [d.entry_points.select(group="torch.backends") for d in distributions(path=added)]
    return not (
        any(name.startswith(READ_AT_START) for name in changed)
        or modules & {*sys.modules, "sitecustomize"}
        or any(extensions)
    )


def next_client(listener):
    """Returns in a process of that client's own."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select([listener, sys.stdin], [], [])[0]:
        import_libraries()
        client, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()
    os._exit(0)


def supervise(client, fork):
    """Tells the client how the fork ended, or ends the fork if the client was killed."""
    with suppress(ConnectionError):
        client.sendall(b"%d\n" % fork)
        select([client, os.pidfd_open(fork)], [], [])
    with suppress(ProcessLookupError):
        os.kill(fork, signal.SIGKILL)
        os.killpg(fork, signal.SIGKILL)
    with suppress(ConnectionError):
        client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    os._exit(0)


def take_files(received, numbers):
    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in received]
    for file in received:
        os.close(file)
    for file, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        old = getattr(sys, name)
        new = open(old.fileno(), mode, errors=old.errors, closefd=False)  # noqa: SIM115
        new.reconfigure(line_buffering=name == "stderr" or bool(os.getenv("PYTHONUNBUFFERED")))
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def take_surroundings(folder, variables):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    own = python_path(VARIABLES)
    sys.path[:] = [folder, *python_path(variables), *(p for p in sys.path if p not in own)]
    # Those of packages that were installed in editable mode since the server started.
    for file in sorted(set(PACKAGES.glob("*.pth")) - PATH_FILES):
        site.addpackage(str(PACKAGES), file.name, set())
    tempfile.tempdir = None
    sys.modules["torch"].default_generator.seed()
    import_module("numpy.random").seed()


def run():
    """Does as `sys.argv` says, and gives the exit code."""
    try:
        if sys.argv[0] == "-m":
            runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
        elif sys.argv[0] == "-c":
            exec(sys.argv.pop(1), {"__name__": "__main__"})
        else:
            sys.path[0] = str(Path(sys.argv[0]).parent)
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except Exception:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def end(code):
    """As Python does, but without taking the libraries apart, which is slow."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def serve(descriptor, stand_in):
    client = next_client(socket.socket(fileno=int(descriptor)))
    _, received, *_ = socket.recv_fds(client, 1, MOST_FILES)
    with client.makefile() as requests:
        arguments, folder, variables, numbers = json.loads(requests.readline())
    if not starts_alike(folder, variables):
        client.sendall(b"0\n")
        os._exit(0)
    if fork := os.fork():
        for file in received:
            os.close(file)
        supervise(client, fork)
    os.setsid()
    client.close()
    take_files(received, numbers)
    take_surroundings(folder, variables)
    sys.executable, sys.argv = stand_in, arguments
    end(run())


serve(*sys.argv[1:])
