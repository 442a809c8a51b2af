"""The files that a command was asked to write."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from hwbench.core.errors import UsageError
from hwbench.core.files import replace_file, require_writable, writing
from hwbench.report.overview import Overview
from hwbench.results.file import write_report
from hwbench.results.records import Report


@dataclass(frozen=True)
class Outputs:
    json: Path | None
    views: Mapping[str, Path]
    """By the name of the option, which is also that of the module that renders it."""

    @classmethod
    def given(cls, **paths: str | os.PathLike[str] | None) -> Outputs:
        views = {name: Path(path).expanduser() for name, path in paths.items() if path is not None}
        return cls(views.pop("json", None), views)

    def check(self, inputs: Iterable[Path] = ()) -> None:
        taken = {path.resolve(): "is also an input" for path in inputs}
        for name, path in {**({"json": self.json} if self.json else {}), **self.views}.items():
            with writing(path):
                require_writable(path)
            if clash := taken.get(path.resolve()):
                raise UsageError(f"--{name} would overwrite {path}, which {clash}")
            # As in `report --html *.json`, where the option has taken a result file's name.
            if name != "json" and path.suffix.lower() == ".json":
                raise UsageError(
                    f"--{name} needs a file of its own, and {path} is named like results"
                )
            taken[path.resolve()] = f"is also the file for --{name}"

    def write_run(self, report: Report) -> None:
        if self.json:
            write_report(self.json, report)
        if self.views:
            self.write_views(Overview({self.json.stem if self.json else "this run": report}))

    def write_views(self, overview: Overview) -> None:
        for name, path in self.views.items():
            text = import_module(f"hwbench.report.{name}").render(overview)
            with writing(path):
                replace_file(path, text)
