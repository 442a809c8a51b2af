"""Shows each simulated launch to the chip's own Triton compiler.

`description` turns a launch into JSON, which is also its key in the cache. `server` rebuilds it in
the toolchain's Python, and `process` keeps that server alive.
"""

import atexit
import hashlib
import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from platformdirs import user_cache_path

from hwbench import KernelFault, Unavailable
from hwbench_portable.compiler.process import SERVER, Answer, Process


class Rejected(KernelFault):
    """The compiler does not take this launch."""


class Unfit(Rejected):
    """The vendor's autotuner would pass over such a configuration, and try the next."""


@dataclass(frozen=True)
class Toolchain:
    name: str
    """With every version that its answers depend on."""
    python: Path
    adapter: Path
    """A file that this Python can import. `server` says what it defines."""
    path: tuple[str, ...] = ()
    """Further folders to import from: the server ignores PYTHONPATH and the user's packages."""
    helpers: tuple[Path, ...] = ()
    """The files of ours that the adapter imports, on which its answers depend too."""

    @classmethod
    def installed(cls, adapter: Path, *helpers: Path) -> "Toolchain":
        """The Triton of this environment."""
        import triton

        name = f"Triton {triton.__version__}"
        return cls(name, Path(sys.executable), adapter, (*sys.path,), helpers)

    def process(self) -> Process:
        arguments = [str(SERVER), str(self.adapter), *self.path]
        return Process(self.name, [str(self.python), "-I", *arguments])


def require_checks_on() -> None:
    if os.environ.get("HWBENCH_COMPILER_CHECKS", "").strip() == "0":
        raise Unavailable("HWBENCH_COMPILER_CHECKS is 0")


class Compiler:
    """Its methods raise `Unavailable`, with the cause, where the check cannot be made."""

    def __init__(self, target: str, find: Callable[[], Toolchain]) -> None:
        self._target, self._find = target, cache(find)
        self._answers: dict[str, Answer] = {}

    def toolchain(self) -> Toolchain:
        require_checks_on()
        return self._find()

    def require_working(self) -> None:
        _process(self.toolchain()).require_working(self._target)

    def key(self, launch: Mapping[str, Any]) -> str:
        """A hash of all that the answer to a launch depends on."""
        asked = self._request(launch).encode()
        return hashlib.sha256(_identity(self.toolchain()) + asked).hexdigest()

    def check(self, launch: Mapping[str, Any]) -> dict[str, Any]:
        """The entry for `Observation.builds` of a launch that `description` gave."""
        toolchain, function = self.toolchain(), launch["functions"][0]["name"]
        if (key := self.key(launch)) not in self._answers:
            file = cache_folder("compiler") / f"{key}.json"
            self._answers[key] = self._answer(toolchain, self._request(launch), file)
        match self._answers[key]:
            case {"accepted": figures}:
                return {"function": function, "compiler": toolchain.name, **figures}
            case {"rejected": quote} as answer:
                raise (Unfit if answer.get("unfit") else Rejected)(
                    f"{function} is rejected for {self._target} by {toolchain.name}: {quote}"
                )
            case answer:
                raise Unavailable(f"{toolchain.name} gave no verdict: {answer['undecided']}")

    def _request(self, launch: Mapping[str, Any]) -> str:
        return json.dumps({"target": self._target, **launch})

    def _answer(self, toolchain: Toolchain, request: str, file: Path) -> Answer:
        with suppress(OSError, ValueError):
            match json.loads(file.read_bytes()):
                case {"accepted": dict()} | {"rejected": str()} as kept:
                    return dict(kept)
        answer = _process(toolchain).ask(request)
        if "accepted" not in answer:
            # A toolchain that rejects everything says nothing about this kernel.
            self.require_working()
        if "undecided" not in answer:
            # A reader takes half a file for none, and a cache that cannot be written costs time.
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(json.dumps(answer), encoding="utf-8")
        return answer


def cache_folder(name: str) -> Path:
    return user_cache_path("hwbench") / name


def cached_build(name: str, key: object, suffix: str, build: Callable[[Path], object]) -> Path:
    """The file that `build` writes, from the cache `name` if it has been built for this key."""
    folder = cache_folder(name)
    path = folder / (hashlib.sha256(repr(key).encode()).hexdigest() + suffix)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # Moved in whole, since other workers may be after the same one.
        with TemporaryDirectory(dir=folder) as scratch:
            build(draft := Path(scratch) / path.name)
            draft.replace(path)
    return path


@cache
def _identity(toolchain: Toolchain) -> bytes:
    driving = b"".join(map(Path.read_bytes, (SERVER, toolchain.adapter, *toolchain.helpers)))
    return hashlib.sha256(toolchain.name.encode() + driving).digest()


@cache
def _process(toolchain: Toolchain) -> Process:
    process = toolchain.process()
    atexit.register(process.close)
    return process
