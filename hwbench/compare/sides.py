"""Chooses the two sides of a comparison, and pairs their results."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hwbench.core.errors import UsageError, unknown
from hwbench.results.file import read_report
from hwbench.results.records import Report, Result

Pair = tuple[Result, Result]


@dataclass(frozen=True)
class Side:
    name: str
    report: Report
    results: list[Result]


@dataclass(frozen=True)
class Matching:
    old: Side
    new: Side
    pairs: list[Pair]
    vanished: list[Result]
    added: list[Result]
    across_kernels: bool


def match_files(paths: Sequence[Path], kernels: Sequence[str], devices: Sequence[str]) -> Matching:
    """One kernel or device narrows both sides. Of two, the first is old and the second new."""
    for what, given in (("files", paths), ("--kernel", kernels), ("--device", devices)):
        if len(given) > 2:
            raise UsageError(f"a comparison has two sides, and {what} gives {len(given)}")
    if 2 not in (len(paths), len(kernels), len(devices)):
        raise UsageError("give two result files, or one with --kernel or --device twice")
    reports = {path: read_report(path) for path in dict.fromkeys(paths)}
    old, new = (
        _side(paths[at], reports[paths[at]], _nth(kernels, at), _nth(devices, at)) for at in (0, -1)
    )
    matching = match(old, new, across_kernels=len(kernels) == 2)
    if not matching.pairs:
        hint = ""
        if {result.case for result in old.results} & {result.case for result in new.results}:
            hint = ". To set unlike kernels side by side, give --kernel twice"
        elif len(devices) == 2:
            hint = ". Devices run the same cases only with --replicate"
        raise UsageError(
            f"nothing was compared: {old.name} and {new.name} share no case and kernel{hint}"
        )
    return matching


def match(old: Side, new: Side, across_kernels: bool = False) -> Matching:
    def work(result: Result) -> Hashable:
        return result.case, across_kernels or os.path.normpath(result.kernel)

    # A case may have run on several devices, or under several bounds. The likest pair up first.
    likenesses: list[Callable[[Result, str], Hashable]] = [
        lambda result, model: (work(result), result.bound, model, result.device),
        lambda result, model: (work(result), result.bound, model),
        lambda result, _: (work(result), result.bound),
        lambda result, _: work(result),
        # The same file by an absolute path, or in another checkout.
        lambda result, _: (result.case, Path(result.kernel).name),
    ]
    left, partners = dict(enumerate(old.results)), {}
    for likeness in likenesses:
        free: dict[Hashable, deque[int]] = defaultdict(deque)
        for at, result in left.items():
            free[likeness(result, old.report.device_of(result).device)].append(at)
        for at, result in enumerate(new.results):
            found = free.get(likeness(result, new.report.device_of(result).device))
            if found and at not in partners:
                partners[at] = left.pop(found.popleft())
    pairs = [(partners[at], result) for at, result in enumerate(new.results) if at in partners]
    added = [result for at, result in enumerate(new.results) if at not in partners]
    return Matching(old, new, pairs, list(left.values()), added, across_kernels)


def _nth(given: Sequence[str], at: int) -> str | None:
    return given[at] if given else None


def _side(path: Path, report: Report, kernel: str | None, device: str | None) -> Side:
    name, results = str(path), report.results
    if kernel is not None:
        known = dict.fromkeys(result.kernel for result in results)
        if not (
            results := [
                r for r in results if os.path.normpath(r.kernel) == os.path.normpath(kernel)
            ]
        ):
            raise unknown(f"kernel in {path}", kernel, known)
        name = f"{kernel} in {name}"
    if device is not None:
        label = _label(path, report, device)
        name, results = f"{name} on {label}", [r for r in results if r.device == label]
    return Side(name, report, results)


def _label(path: Path, report: Report, given: str) -> str:
    devices = report.environment.devices
    found = [
        label for label, device in devices.items() if given in (label, str(device.device_index))
    ]
    if len(found) != 1:
        raise unknown(f"device in {path}", given, devices)
    return found[0]
