"""Reads and writes result files. `python -m hwbench.results.file` prints their JSON Schema."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hwbench.core.errors import UsageError
from hwbench.core.files import replace_file, writing
from hwbench.results.records import (
    BAD_STATUSES,
    NOT_COMPILER_CHECKED,
    SCHEMA_VERSION,
    Report,
    Result,
)

MOST_BYTES = 512 << 20
# A cut leaves the parser inside the last string, number or word, or just after it.
_CUT = re.compile(r'"(?:[^"\\]|\\.)*+\\?|[^,:{}\[\]]*')


def journal_path(result_file: Path) -> Path:
    """Where a run keeps its results until it has written `result_file`."""
    return Path(f"{result_file}.journal")


def write_report(path: Path, report: Report) -> None:
    with writing(path):
        replace_file(path, report.model_dump_json(indent=1) + "\n")


def read_reports(paths: Sequence[Path]) -> dict[str, Report]:
    """By the shortest names that tell them apart. A file given twice counts once."""
    distinct = {path.resolve(): path for path in paths}.values()
    by_name_alone = len({path.stem for path in distinct}) == len(distinct)
    return {path.stem if by_name_alone else str(path): read_report(path) for path in distinct}


def read_report(path: Path, beside_a_journal: bool = False) -> Report:
    # The file, if there is one, is an older run's, and its passes may no longer hold.
    if not beside_a_journal and os.path.lexists(journal := journal_path(path)):
        raise UsageError(
            f"the run that writes {path} was killed, or is still going: "
            f"finish it with --resume, or delete {journal}"
        )
    document = _parsed(path)
    if not isinstance(document, dict) or not {"schema", "results"} & document.keys():
        raise UsageError(f"{path} is not a result file: `hwbench run --json FILE` writes one")
    version = document.get("schema")
    if isinstance(version, int | float) and version > SCHEMA_VERSION:
        raise UsageError(
            f"{path} has schema {version}, and this hwbench reads up to schema {SCHEMA_VERSION}: "
            "upgrade hwbench"
        )
    for name in ("schema", "results"):
        if name not in document:
            raise UsageError(f"{path} is not a valid result file: {name}: Field required")
    try:
        report = Report.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise UsageError(f"{path} is not a valid result file: {place}: {first['msg']}") from None

    environment = report.environment
    environment.devices = environment.devices or {environment.label: environment.first_device()}
    for at, result in enumerate(report.results):
        result.device = result.device or environment.label
        migrate(result)
        if fault := _contradiction(result, report):
            raise UsageError(f"{path} is not a valid result file: results.{at}: {fault}")
    return report


def migrate(result: Result) -> None:
    """Release 0.1.0 kept these causes in the notes alone."""
    if "unchecked" not in result.model_fields_set:
        causes = (note.partition(NOT_COMPILER_CHECKED) for note in result.notes)
        result.unchecked = [cause for before, words, cause in causes if words and not before]


def _parsed(path: Path) -> Any:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise UsageError(f"{path}: a result file may be at most {MOST_BYTES >> 20} MiB")
        with path.open("rb") as file:
            data = file.read(MOST_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    try:
        return json.loads(data, object_pairs_hook=partial(_without_repeats, path))
    except UsageError:
        raise
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise UsageError(f"{path} is empty") from None
        if error.doc.lstrip().startswith("{") and _CUT.fullmatch(error.doc, error.pos):
            raise UsageError(f"{path} is truncated: it ends before its JSON does") from None
        raise UsageError(f"{path}:{error.lineno}: not JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON, or is truncated: {error}") from None


def _without_repeats(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise UsageError(f"{path} is not a valid result file: an object has {name!r} twice")
    return fields


def _contradiction(result: Result, report: Report) -> str | None:
    """What the schema cannot say, and no report may pass on."""
    if result.device not in report.environment.devices:
        return f"environment.devices has no {result.device!r}"
    if result.mode != report.device_of(result).mode:
        return f"its mode is not that of {result.device}"
    if result.known_failure and result.status not in BAD_STATUSES:
        return "only a kernel that failed, crashed or timed out can be a known failure"
    if result.traffic and result.traffic.least_bytes < 0:
        return "least_bytes must be 0 or more"
    error_map = result.diagnosis and result.diagnosis.error_map
    if error_map and len(set(map(len, error_map.cells))) > 1:
        return "the rows of its error map differ in length"
    if not (timing := result.timing):
        return None
    if result.mode == "sim" or result.status != "passed":
        return "only a kernel that passed on a device can have a timing"
    positive = [
        timing.median_us,
        *(x for x in (timing.baseline_us, timing.speedup) if x is not None),
    ]
    positive += (
        [x for x in (timing.roof.gb_per_s, timing.roof.tflop_per_s) if x is not None]
        if timing.roof
        else []
    )
    rest = [timing.floor_us or 0, *timing.samples_us, timing.gb_per_s or 0, timing.tflop_per_s or 0]
    if not all(0 < x < math.inf for x in positive) or not all(0 <= x < math.inf for x in rest):
        return "times and rates must be finite and positive"
    return None


def json_schema() -> dict[str, Any]:
    schema = Report.model_json_schema(mode="serialization")
    # It follows from other fields, and older files lack it.
    schema["$defs"]["Result"]["required"].remove("compiler_checked")
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": f"hwbench results, schema {SCHEMA_VERSION}",
        "required": ["schema", "environment", "results"],
    }


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
