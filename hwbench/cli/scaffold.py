"""`hwbench new-plugin`: writes a package to start a backend from."""

import keyword
import re
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from hwbench.core.errors import UsageError
from hwbench.plugins.registry import registry

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "backend.py": "hwbench_${name}/__init__.py",
    "kernels.py": "hwbench_${name}/kernels.py",
    "test_conformance.py": "tests/test_conformance.py",
}


def new_plugin(given: str) -> Path:
    """The folder that was written, under the current one."""
    name = given.lower().replace("-", "_").removeprefix("hwbench_")
    if not re.fullmatch(r"[a-z](_?[a-z0-9]){0,39}", name) or keyword.iskeyword(name):
        raise UsageError(
            f"{given!r} cannot name a backend: use a letter, then letters, digits or _"
        )
    if name in (*registry().backends, *registry().names, "sim", "kernels") or find_spec(
        f"hwbench_{name}"
    ):
        raise UsageError(f"the name {name!r} is taken")
    folder = Path(given)
    names = {"name": name, "Name": name.title().replace("_", ""), "dashed": name.replace("_", "-")}
    try:
        folder.mkdir()
        for source, target in _FILES.items():
            text = files("hwbench.cli").joinpath(f"template/{source}.in").read_text("utf-8")
            path = folder / Template(target).substitute(names)
            path.parent.mkdir(exist_ok=True)
            path.write_text(Template(text).substitute(names), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot create {folder}: {error.strerror}") from None
    return folder
