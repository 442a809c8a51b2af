"""The compiler's process. It starts at the first request, and again after a crash or a hang."""

import json
import os
import select
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from hwbench import Unavailable

SERVER = Path(__file__).with_name("server.py")
# Half of a case's default timeout, so that a compiler's hang is not laid at the kernel's door.
TIMEOUT_S = 60.0
# These change what Triton builds, and are no part of the cache's key.
_SETTINGS = ("TRITON_", "MLIR_", "LLVM_", "AMDGCN_")
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)

# One of {"accepted": figures}, {"rejected": quote} and {"undecided": cause}. A rejection
# also has "unfit" if an autotuner would pass over it.
Answer = dict[str, Any]


class Process:
    def __init__(self, name: str, command: list[str]) -> None:
        self._name, self._command = name, command
        self._server: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._broken: str | None = None

    def require_working(self, target: str) -> None:
        """It must accept a kernel that does next to nothing."""
        answer = self.ask(json.dumps({"target": target}))
        if "accepted" not in answer:
            cause = answer.get("rejected") or answer["undecided"]
            self._broken = f"{self._name} is broken: {cause}"
            raise Unavailable(self._broken)

    def ask(self, request: str) -> Answer:
        if self._broken:
            raise Unavailable(self._broken)
        with self._lock:
            try:
                return self._exchange(self._server or self._start(), request)
            except OSError as error:
                self.close()
                return {"undecided": str(error)}
            except BaseException:
                # The next request would get this one's answer.
                self.close()
                raise

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = TemporaryFile("a+b")  # noqa: SIM115
        self._server = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={name: text for name, text in os.environ.items() if not name.startswith(_SETTINGS)},
        )
        return self._server

    def _exchange(self, server: subprocess.Popen[bytes], request: str) -> Answer:
        assert server.stdin and server.stdout
        self._log.truncate(0)
        # If it has died meanwhile, reading finds out how.
        with suppress(BrokenPipeError):
            server.stdin.write(request.encode() + b"\n")
            server.stdin.flush()
        waiting = select.poll()
        waiting.register(server.stdout, select.POLLIN)
        if not waiting.poll(TIMEOUT_S * 1000):
            self.close()
            return {"undecided": f"no answer in {TIMEOUT_S:g} s"}
        if line := server.stdout.readline():
            answer = json.loads(line)
            # MLIR prints its reasons, and raises only that a pass failed.
            if "rejected" in answer and (said := [s for s in self._printed() if "error:" in s]):
                answer["rejected"] += f" ({said[0]})"
            return answer
        code, last = server.wait(), "".join(f": {said}" for said in self._printed()[-1:])
        self.close()
        if -code in _CRASHES:
            return {"rejected": f"the compiler crashed with {signal.Signals(-code).name}{last}"}
        return {"undecided": f"its process ended with status {code}{last}"}

    def _printed(self) -> list[str]:
        self._log.seek(0)
        return [line[:500] for line in self._log.read().decode(errors="replace").splitlines()]

    def close(self) -> None:
        import psutil

        server, self._server = self._server, None
        if server is None:
            return
        if server.poll() is None:
            with suppress(psutil.Error):
                for child in psutil.Process(server.pid).children(recursive=True):
                    child.kill()
            server.kill()
        with suppress(BrokenPipeError), server, self._log:
            pass
