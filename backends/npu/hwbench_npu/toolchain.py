"""Finds the Ascend compiler. It has its own environment, since triton-ascend replaces triton."""

import os
import sys
from importlib.metadata import distributions
from pathlib import Path

from platformdirs import user_data_path

from hwbench import Unavailable
from hwbench_portable.compiler import Toolchain

VARIABLE = "HWBENCH_ASCEND_TOOLCHAIN"
# Later releases of ascendnpu-ir are less strict, and exit 1 even on a kernel that they accept.
COMPILERS = {"triton-ascend": "3.2.0", "ascendnpu-ir": "1.0.0"}
MARKER = "hwbench-toolchain"
"""A file in each folder that `install` made. It is empty until the installation has finished."""


def folder() -> Path:
    if named := os.environ.get(VARIABLE):
        return Path(os.path.expanduser(named)).absolute()  # noqa: PTH111
    # Where `make run` puts it.
    if (marker := Path(sys.prefix, "ascend", MARKER)).is_file() and marker.stat().st_size:
        return marker.parent
    return user_data_path("hwbench") / "ascend"


def find() -> Toolchain:
    home = folder()
    packages = [str(path) for path in home.glob("lib/python3*/site-packages")]
    found = {str(d.name).replace("_", "-"): d.version for d in distributions(path=packages)}
    unfinished = (home / MARKER).is_file() and not (home / MARKER).stat().st_size
    if unfinished or not COMPILERS.keys() <= found.keys():
        where = f" in {home}, which {VARIABLE} names" if os.environ.get(VARIABLE) else ""
        raise Unavailable(f"no Ascend compiler is installed{where}: run hwbench install-ascend")
    for name, version in COMPILERS.items():
        if found[name] != version:
            raise Unavailable(f"{home} holds {name} {found[name]}, and the check needs {version}")
    return toolchain_in(home)


def toolchain_in(home: Path) -> Toolchain:
    name = " with ".join(f"{name} {version}" for name, version in COMPILERS.items())
    return Toolchain(name, home / "bin/python", Path(__file__).with_name("adapter.py"))
