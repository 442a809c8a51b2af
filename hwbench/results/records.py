"""Results, and the JSON file that holds them. docs/results.md describes the fields."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, computed_field

from hwbench.core.case import Case
from hwbench.core.phases import Phase, PhaseError
from hwbench.core.settings import Tolerance

Status = Literal["passed", "failed", "unsupported", "skipped", "crashed", "timeout"]
BAD_STATUSES = ("failed", "crashed", "timeout")
SCHEMA_VERSION = 1
NOT_COMPILER_CHECKED = "not compiler-checked: "
"""Each of a result's `unchecked` causes is also among its notes, after these words."""
AnyFloat = Annotated[
    float,
    WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}),
]


class Record(BaseModel):
    # JSON has no NaN or infinity, and a wrong kernel's output often does.
    model_config = ConfigDict(
        ser_json_inf_nan="strings", validate_by_name=True, serialize_by_alias=True
    )


class Element(Record):
    output: str
    index: list[int]
    got: AnyFloat
    expected: AnyFloat
    bound: AnyFloat


class ErrorMap(Record):
    """An output as a grid: its last axis runs across, and all the others down.

    Each digit is a cell. It is 0 if no element there is wrong, and else the wrong share in ninths,
    rounded up.
    """

    output: str
    shape: list[int]
    cells: list[Annotated[str, Field(pattern="^[0-9]{1,256}$")]] = Field(min_length=1)


class Diagnosis(Record):
    cause: str | None = None
    worst: Element | None = None
    where: list[str] = []
    error_map: ErrorMap | None = None
    traceback: str | None = None
    smallest_case: str | None = None
    rerun: str | None = None
    capture: str | None = None


class Roof(Record):
    """The device's ceilings that apply to one case."""

    gb_per_s: float
    tflop_per_s: float | None = None
    matrix_dtype: str | None = None
    stated: list[Literal["memory", "matrix"]] = []


class TimedLaunch(Record):
    """A kernel or a copy on the device. Its start counts from the call's first."""

    name: str
    start_us: float
    duration_us: float

    @property
    def short_name(self) -> str:
        """Without a C++ function's return type, namespaces, template arguments and parameters."""
        name = self.name.replace("(anonymous namespace)::", "").removeprefix("void ")
        return re.split("[<(]", name)[0].rpartition("::")[2].strip() or self.name


class Timing(Record):
    median_us: float
    interval_us: tuple[float, float]
    samples_us: list[float]
    host_us: float
    timer: str
    cache: str
    core_mhz: tuple[int, int] | None = None
    memory_mhz: tuple[int, int] | None = None
    throttled: list[str] = []
    warnings: list[str] = []
    gb_per_s: float | None = None
    tflop_per_s: float | None = None
    floor_us: float | None = None
    percent_of_floor: float | None = None
    limited_by: Literal["memory", "matrix"] | None = None
    roof: Roof | None = None
    peak_extra_bytes: int | None = None
    baseline_us: float | None = None
    speedup: float | None = None
    launches: list[TimedLaunch] = []

    @property
    def shares(self) -> dict[str, float]:
        """For each name among the launches, its part of their time. The largest is first."""
        times: dict[str, float] = {}
        for launch in self.launches:
            times[launch.short_name] = times.get(launch.short_name, 0.0) + launch.duration_us
        total = sum(times.values()) or 1.0
        return {name: times[name] / total for name in sorted(times, key=lambda n: -times[n])}

    def __str__(self) -> str:
        low, high = self.interval_us
        shares = ", ".join(f"{name} {share:.0%}" for name, share in self.shares.items())
        return (
            f"{self.median_us:,.2f} µs ({low:,.2f} to {high:,.2f}; "
            + f"{self.timer}, {self.cache} cache)"
            + f": {shares}" * bool(shares)
            + "".join(f" ! {warning}" for warning in self.warnings)
        )


class Traffic(Record):
    launches: int
    bytes_loaded: int
    bytes_stored: int
    least_bytes: int
    accesses: int | None = None
    """Loads, stores and atomics, once for each program. None where only bytes were counted."""
    uncoalesced_accesses: int | None = None
    """Those whose lanes are not neighbours in memory along any axis of the block."""
    lanes: int | None = None
    """The elements of all the accesses' blocks."""
    idle_lanes: int | None = None
    """Those that were masked off."""


class Build(Record):
    """A device function that the chip's compiler accepted. It may not give the figures."""

    function: str
    compiler: str
    configuration: str | None = None
    registers: int | None = None
    scalar_registers: int | None = None
    shared_bytes: int | None = None
    spills: int | None = None
    matrix_instructions: int | None = None


class Result(Record):
    case: str
    op: str
    kernel: str
    backend: str
    mode: str
    device: str = ""
    status: Status
    reason: str = ""
    known_failure: str | None = None
    killed: bool = False
    error_ratio: AnyFloat | None = None
    bound: str = "derived"
    perturbed: list[str] = []
    smallest_error_caught: float | None = None
    also_passes: str | None = None
    stated: bool = False
    scaled_from: str | None = None
    deterministic: bool | None = None
    notes: list[str] = []
    diagnosis: Diagnosis | None = None
    traffic: Traffic | None = None
    builds: list[Build] = []
    unchecked: list[str] = []
    timing: Timing | None = None
    untimed: str | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def compiler_checked(self) -> bool | None:
        """In simulation, whether the chip's compiler accepted every launch. Null on a device."""
        return bool(self.builds) and not self.unchecked if self.mode == "sim" else None

    @property
    def passed_uncompiled(self) -> bool:
        return self.status == "passed" and self.compiler_checked is False

    @property
    def fails_the_run(self) -> bool:
        return self.status in BAD_STATUSES and not self.known_failure

    @property
    def shows_something(self) -> bool:
        """Whether it passed where a kernel that computes nothing would not have."""
        return self.status == "passed" and not self.also_passes

    @property
    def is_checked(self) -> bool:
        """Whether the kernel got a verdict, good or bad."""
        return self.status not in ("unsupported", "skipped")

    @property
    def is_baseline(self) -> bool:
        return self.timing is not None and self.timing.baseline_us == self.timing.median_us

    def explain(self) -> list[str]:
        """The lines that tell a kernel's author what went wrong."""
        lines = [self.reason]
        if found := self.diagnosis:
            lines += found.traceback.splitlines() if found.traceback else []
            lines += [f"likely cause: {found.cause}"] if found.cause else []
            lines += [f"where: {'; '.join(found.where)}"] if found.where else []
            lines += (
                [f"smallest failing case: {found.smallest_case}"] if found.smallest_case else []
            )
            lines += [f"rerun: {found.rerun}"] if found.rerun else []
            lines += [f"captured in: {found.capture}"] if found.capture else []
        return lines

    def failure_text(self) -> str:
        return "\n  ".join([f"{self.kernel} {self.status} on {self.case}", *self.explain()])


def blank_result(
    case: Case, kernel: str, backend: str, mode: str, tolerance: Tolerance | None
) -> Result:
    """It says `passed` until something is found."""
    return Result(
        case=case.id,
        op=case.op,
        kernel=kernel,
        backend=backend,
        mode=mode,
        status="passed",
        bound=str(tolerance or "derived"),
    )


class CaseError(Record):
    """Why a kernel has no result on a case: a fault in hwbench, a reference or an input maker."""

    case: str
    kernel: str
    device: str = ""
    phase: Phase
    message: str
    traceback: str | None = None

    @classmethod
    def of(cls, case: Case, kernel: str, error: PhaseError) -> CaseError:
        return cls(
            case=case.id,
            kernel=kernel,
            phase=error.phase,
            message=str(error),
            traceback=error.frames,
        )


class KnownEntry(Record):
    """One pattern of a known-failures file, and how many of a run's results it met."""

    place: str
    case: str
    reason: str
    matched: int = 0
    excused: int = 0
    passed: int = 0
    uncompiled: int = 0
    passing: list[str] = []


class DeviceInfo(Record):
    backend: str
    mode: str
    device: str
    device_index: int
    host: str = ""
    pool: str = ""
    versions: dict[str, str]
    arithmetic: str = ""

    @property
    def simulated(self) -> bool:
        return self.mode == "sim"

    @property
    def label(self) -> str:
        """What a result calls it: `backend:index`, after the host if it is in a cluster's pool."""
        local = f"{self.backend}:{'sim' if self.simulated else self.device_index}"
        return f"{self.host}/{local}" if self.pool else local


class TensorGroup(Record):
    """A model's tensors of one shape and format. The cases check the first of them."""

    tensors: int
    stored_bytes: int
    products_a_step: int
    cases: list[str] = []
    product: str | None = None


class ModelWeights(Record):
    file: str
    parts: int
    groups: list[TensorGroup]


class Environment(DeviceInfo):
    """The run, and its first device. `devices` holds every device, by label."""

    seed: int
    command: str = ""
    started: str
    sources: dict[str, str] = {}
    packages: dict[str, str] = {}
    fingerprint: str = ""
    reused: int = 0
    problems: dict[str, str] = {}
    notes: list[str] = []
    problem_set: list[str] = []
    without_kernel: dict[str, list[str]] = {}
    devices: dict[str, DeviceInfo] = {}
    models: list[ModelWeights] = []

    def add_loaded(self, sources: Mapping[str, str], packages: Mapping[str, str]) -> None:
        """The first digest of a file stays: if it has changed since, the run is stale."""
        self.sources = dict(sorted({**sources, **self.sources}.items()))
        self.packages = dict(sorted({**packages, **self.packages}.items()))

    def first_device(self) -> DeviceInfo:
        return DeviceInfo(**{name: getattr(self, name) for name in DeviceInfo.model_fields})


class Report(Record):
    format_version: Literal[1] = Field(default=1, alias="schema")
    environment: Environment
    interrupted: bool = False
    results: list[Result] = []
    errors: list[CaseError] = []
    gaps: list[str] = []
    known_failures: list[KnownEntry] = []

    @property
    def exit_status(self) -> int:
        if any(result.fails_the_run for result in self.results):
            return 1
        passed = any(result.status == "passed" for result in self.results)
        return 0 if passed and not (self.errors or self.all_gaps() or self.interrupted) else 2

    def all_gaps(self) -> list[str]:
        """With each kernel that has only known failures to show, which follows from the results."""
        if self.interrupted or not any(result.known_failure for result in self.results):
            return self.gaps
        by_kernel: dict[tuple[str, str, str, str], list[Result]] = {}
        for result in self.results:
            key = result.op, result.kernel, result.backend, self.device_of(result).device
            by_kernel.setdefault(key, []).append(result)
        several = len({key[2:] for key in by_kernel}) > 1
        return self.gaps + [
            f"{kernel} passed no case of {op}{f' on {device}' * several}"
            + " that shows anything" * any(result.status == "passed" for result in own)
            + ": known failures alone are no success"
            for (op, kernel, _, device), own in by_kernel.items()
            if any(result.known_failure for result in own)
            and not any(result.shows_something or result.fails_the_run for result in own)
        ]

    def shortfall(self) -> str:
        """Why a run in which no kernel failed is still no success."""
        if self.errors:
            return self.errors[0].message
        if not any(result.is_checked for result in self.results):
            return "nothing was checked: every result is unsupported or skipped"
        return next(iter(self.all_gaps()), "the run is unfinished")

    def device_of(self, result: Result) -> DeviceInfo:
        return self.environment.devices.get(result.device, self.environment)
