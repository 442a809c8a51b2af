"""Whose fault an exception is: the kernel's, which sets a result's status, or the user's."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hwbench.errors import KernelFault, Unavailable, UsageError, describe
from hwbench.results import Diagnosis, Result
from hwbench.verdict.compare import Mismatch

_HOST_FOLDER = str(Path(__file__).parent)


@contextmanager
def as_usage_error() -> Iterator[None]:
    """For work that is ours and not the kernel's. The worker survives only this error."""
    try:
        yield
    except UsageError:
        raise
    except NotImplementedError as error:
        raise Unavailable(str(error)) from None
    except Exception as error:
        raise UsageError(_storable(describe(error))) from None


@contextmanager
def recorded(*results: Result) -> Iterator[None]:
    """Turns whatever goes wrong into the results' status."""
    try:
        yield
    except (Exception, SystemExit) as error:
        for result in results:
            record_failure(result, error)


def record_failure(result: Result, error: BaseException) -> None:
    result.timing = result.error_ratio = None
    result.reason = " ".join(str(error).split())
    if isinstance(error, Mismatch):
        result.status, result.error_ratio = "failed", error.ratio
        result.diagnosis = Diagnosis(
            worst=error.worst, where=list(error.where), error_map=error.error_map
        )
    elif isinstance(error, KernelFault):
        result.status, result.diagnosis = "failed", Diagnosis()
    elif isinstance(error, NotImplementedError):
        result.status, result.reason = "unsupported", result.reason or "the kernel declined"
    elif isinstance(error, Unavailable):
        result.status = "skipped"
    else:
        result.status, result.reason = "crashed", describe(error)
        result.diagnosis = Diagnosis(traceback=_storable(_frames_outside_host(error)))
    result.reason = _storable(result.reason)


def _storable(text: str) -> str:
    """A message about undecodable bytes holds lone surrogates, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def _frames_outside_host(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    outside = [
        frame
        for frame in frames
        if not frame.filename.startswith(_HOST_FOLDER + "/") and "contextlib" not in frame.filename
    ]
    shown = outside or frames
    return "".join(traceback.format_list(shown if len(shown) <= 6 else shown[:3] + shown[-3:]))
