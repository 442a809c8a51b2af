"""Unpacks a solution whose source files are held in JSON."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from platformdirs import user_cache_path

from hwbench.core.files import replace_file, writing
from hwbench.formats.flashinfer import Solution

# The sources are a package, for relative imports, and their folders are on the path, for others.
_ENTRY = """import importlib, pathlib, sys
package = pathlib.Path(__file__).with_name("hwbench_solution")
sys.path[:0] = [str(package), str(package / {folder!r})]
kernel = getattr(importlib.import_module({module!r}), {function!r})
"""


@dataclass(frozen=True)
class TakesOutputs:
    """A solution in destination-passing style: its outputs follow its inputs."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def unpacked(solution: Solution) -> str:
    """Its kernel as FILE.py:FUNCTION. Triton reads a kernel's source from its file."""
    digest = hashlib.sha256(solution.model_dump_json().encode()).hexdigest()[:24]
    folder = user_cache_path("hwbench") / "solutions" / digest
    file, function = solution.entry
    module = ".".join(["hwbench_solution", *file.with_suffix("").parts])
    texts = {folder / "hwbench_solution" / own.path: own.content for own in solution.sources}
    texts[folder / "entry.py"] = _ENTRY.format(
        folder=str(file.parent), module=module, function=function
    )
    for target, text in texts.items():
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            replace_file(target, text)
    return f"{folder / 'entry.py'}:kernel"
