"""Finds and runs the C++ compilers."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hwbench import UsageError

INCLUDE = Path(__file__).with_name("include")
SHIM = (f"-I{INCLUDE}", "-include", "hip/hip_runtime.h")
_NEWEST_CLANG, _OLDEST_CLANG = 30, 15


class CxxError(UsageError):
    """The message is the compiler's own."""


@dataclass(frozen=True)
class CxxCompiler:
    path: str
    banner: str

    @property
    def name(self) -> str:
        version = re.search(r"\d+\.\d+\.\d+", self.banner)
        return f"{'clang' if self.is_clang else 'g++'} {version[0] if version else ''}".strip()

    @property
    def release(self) -> int:
        """0 if it does not say."""
        found = re.search(r"(\d+)\.\d+\.\d+", self.banner)
        return int(found[1]) if found else 0

    @property
    def is_clang(self) -> bool:
        return "clang" in self.banner

    def run(self, *arguments: str | Path, source: bytes = b"") -> bytes:
        done = subprocess.run([self.path, *arguments], input=source, capture_output=True)
        if done.returncode:
            lines = done.stderr.decode(errors="replace").splitlines()
            errors = [line for line in lines if re.search("error|undefined|multiple", line)]
            raise CxxError(f"{self.name} says: {'; '.join((errors or lines)[:3])[:1500]}")
        return done.stdout


def candidates(*others: str) -> Iterator[CxxCompiler]:
    """Each clang that is installed, newest first, then `others`. HWBENCH_CXX names the only one."""
    numbered = [f"clang-{number}" for number in range(_NEWEST_CLANG, _OLDEST_CLANG - 1, -1)]
    names = [*numbered, "amdclang", "/opt/rocm/llvm/bin/clang", "clang", *others]
    chosen = os.environ.get("HWBENCH_CXX")
    for path in filter(None, map(shutil.which, [chosen] if chosen else names)):
        banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        yield CxxCompiler(path, banner.partition("\n")[0])
