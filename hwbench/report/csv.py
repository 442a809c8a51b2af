"""One row for each result, for a spreadsheet or a data frame."""

import csv
import io
import re

from hwbench.core.text import visible
from hwbench.report.overview import Overview
from hwbench.report.text import BUILD_FIGURES, build_figure, compiler_remarks, peaks, remarks
from hwbench.report.traffic import TRAFFIC_FIGURES, traffic_figures
from hwbench.results.case_ids import dtype_of
from hwbench.results.records import Result

_OF_RESULT = ("case", "op", "kernel", "backend", "mode", "device", "status", "error_ratio", "bound")
_OF_TIMING = (
    "median_us",
    "host_us",
    "gb_per_s",
    "tflop_per_s",
    "percent_of_floor",
    "peak_extra_bytes",
    "speedup",
    "timer",
    "cache",
)
_OF_STRENGTH = ("smallest_error_caught", "also_passes")
_QUALIFIERS = ("known_failure", "compiler_checked")
_OTHERS = ("low_us", "high_us", "device_name", "reason", "remarks", "rerun")
_OF_TRAFFIC = ("bytes_loaded", "bytes_stored", "least_bytes")
# New columns go last, for those who read them by position.
_HEADER = (
    *(*_OF_RESULT, *_OF_TIMING, *_OTHERS, *BUILD_FIGURES, "cause", *_OF_STRENGTH, "dtype"),
    *(*_QUALIFIERS, "arithmetic", "peaks", *_OF_TRAFFIC, *TRAFFIC_FIGURES),
)
# Where a formula could start. In many locales a spreadsheet also cuts cells at semicolons.
_FORMULA = re.compile(r'(^|;)(?=[ "]*[=+\-@])')


def render(overview: Overview) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_HEADER)
    writer.writerows(map(_inert, _cells(result, overview)) for result in overview.results)
    return text.getvalue()


def _cells(result: Result, overview: Overview) -> list[object]:
    timing = result.timing
    return [
        *(getattr(result, name) for name in _OF_RESULT),
        *(timing and getattr(timing, name) for name in _OF_TIMING),
        *(timing.interval_us if timing else (None, None)),
        overview.devices[result.device].device,
        result.reason,
        " | ".join(remarks(result) + compiler_remarks(result)),
        result.diagnosis and result.diagnosis.rerun,
        *(build_figure(result, name) for name in BUILD_FIGURES),
        result.diagnosis and result.diagnosis.cause,
        *(getattr(result, name) for name in _OF_STRENGTH),
        dtype_of(result.case),
        *(getattr(result, name) for name in _QUALIFIERS),
        overview.devices[result.device].arithmetic,
        timing and peaks(timing),
        *(getattr(result.traffic, name, None) for name in _OF_TRAFFIC),
        *traffic_figures(result),
    ]


def _inert(cell: object) -> object:
    return _FORMULA.sub(r"\1'", visible(cell)) if isinstance(cell, str) else cell
