"""Takes the place of a Python process, which runs as a fork of the server."""

import json
import os
import signal
import socket
import sys


def needs_torch(option="", what="", *_):
    if option == "-c":
        return "hwbench.worker" in what
    return option == "-m" and what.partition(".")[0] in ("hwbench", "pytest")


def open_files():
    listed = os.listdir("/proc/self/fd")  # noqa: PTH208
    # One of those was the listing's own.
    return [int(name) for name in listed if os.path.lexists(f"/proc/self/fd/{name}")]


def run_forked(address, arguments):
    """The fork's exit code, or None if the server leaves this to a new Python."""
    files = open_files()
    request = [arguments, os.getcwd(), dict(os.environ), files]  # noqa: PTH109
    with socket.socket(socket.AF_UNIX) as server, server.makefile() as answers:
        server.connect(address)
        socket.send_fds(server, [b" "], files)
        server.sendall(json.dumps(request).encode() + b"\n")
        if not (fork := int(answers.readline())):
            return None
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: os.kill(fork, number))
        # Or whoever is at the other end of one would not see the fork close it.
        for file in set(files) - {2}:
            os.close(file)
        return int(answers.readline() or sys.exit("a test that kills a parent needs cold_start"))


_, address, *arguments = sys.argv
if arguments[:1] == ["-mpytest"]:
    arguments[:1] = ["-m", "pytest"]
if is_asked := arguments[:1] == ["--fork"]:
    del arguments[0]
code = run_forked(address, arguments) if is_asked or needs_torch(*arguments) else None
if code is None:
    os.execv(sys.executable, [sys.executable, *arguments])
if code < 0:
    if -code != signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    os.kill(os.getpid(), -code)
os._exit(code)
