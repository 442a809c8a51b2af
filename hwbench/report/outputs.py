"""The files that a command was asked to write."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from itertools import count
from pathlib import Path

from hwbench.core.errors import UsageError
from hwbench.core.files import replace_file, require_writable, writing
from hwbench.report.overview import Overview

# How each kind of file that we write begins. Results may have been saved again, with sorted keys.
_BEGINNINGS = {
    "json": rb'\{\s*"(schema":\s*\d+,\s*"environment|environment":\s*\{\s*"backend)"',
    "html": rb"<!doctype html>.*<title>hwbench: ",
    "markdown": rb"## hwbench: ",
    "csv": rb"case,op,kernel,backend,",
    "junit": rb"<\?xml[^>]*>\s*<testsuites name=.hwbench.",
    "trace": rb'\{"creator": "hwbench"',
}


@dataclass(frozen=True)
class Outputs:
    paths: Mapping[str, Path]
    """By the name of the option. But for json, that is also the module that renders it."""

    @classmethod
    def given(cls, **paths: str | os.PathLike[str] | None) -> Outputs:
        return cls({name: Path(p).expanduser() for name, p in paths.items() if p is not None})

    @property
    def views(self) -> dict[str, Path]:
        return {name: path for name, path in self.paths.items() if name != "json"}

    def check(self, inputs: Iterable[Path] = ()) -> None:
        taken = {path.resolve(): "is also an input" for path in inputs}
        for name, path in self.paths.items():
            if clash := taken.get(path.resolve()):
                raise UsageError(f"--{name} would overwrite {path}, which {clash}")
            # As in `report --html *.json`, where the option has taken a result file's name.
            if name not in ("json", "trace") and path.suffix.lower() == ".json":
                raise UsageError(
                    f"--{name} needs a file of its own, and {path} is named like results"
                )
            taken[path.resolve()] = f"is also the file for --{name}"
        for name, path in self.paths.items():
            with writing(path):
                require_writable(path)
                if not _may_replace(path, name):
                    raise UsageError(
                        f"--{name} would overwrite {path}, which is not hwbench's "
                        f"{'results' if name == 'json' else 'report'}: "
                        "delete it, or name another file"
                    )

    def write_views(self, overview: Overview) -> None:
        for name, path in self.views.items():
            # Late, since the page needs matplotlib.
            text = import_module(f"hwbench.report.{name}").render(overview)
            with writing(path):
                replace_file(path, text)

    def set_aside(self, name: str) -> Path | None:
        """Move an earlier run's file to FILE.old, so that nobody takes it for this run's."""
        path = self.paths[name].resolve()
        if not path.exists() or not path.stat().st_size:
            return None
        others = (Path(f"{path}.old{number if number > 1 else ''}") for number in count(1))
        with writing(path):
            kept = next(other for other in others if _may_replace(other, name))
            path.replace(kept)
        return kept


def _may_replace(path: Path, kind: str) -> bool:
    """Whether it is missing, empty, or ours. Results and reports do not replace each other."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        head = file.read(2048).removeprefix(b"\xef\xbb\xbf").lstrip()
    found = [name for name, start in _BEGINNINGS.items() if re.match(start, head, re.DOTALL)]
    return not head or (bool(found) and (found == ["json"]) == (kind == "json"))
