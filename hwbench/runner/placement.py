"""The options that say where a run's cases go."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings

MOST_JOBS = 1024
Devices = int | str | Sequence[int] | None


@dataclass(frozen=True)
class Placement:
    devices: tuple[int, ...] = ()
    all_devices: bool = False
    replicate: bool = False
    jobs: int | None = None
    ray: str | None = None
    accelerator_types: tuple[str, ...] = ()

    def options(self) -> list[str]:
        """As words of a command line."""
        devices = "all" if self.all_devices else ",".join(map(str, self.devices))
        pairs = [("device", devices), ("jobs", self.jobs), ("ray", self.ray)]
        pairs += [("accelerator-type", name) for name in self.accelerator_types]
        words = [word for name, value in pairs if value for word in (f"--{name}", str(value))]
        return words + ["--replicate"] * self.replicate


def placed(
    settings: Settings,
    device: Devices,
    replicate: bool,
    jobs: int | None,
    ray: str | None,
    accelerator_type: str | Sequence[str],
) -> Placement:
    types = [accelerator_type] if isinstance(accelerator_type, str) else accelerator_type
    placement = Placement((), False, replicate, jobs, ray, tuple(dict.fromkeys(types)))
    if isinstance(device, str) and device.strip().lower() == "all":
        placement = replace(placement, all_devices=True)
    elif device is not None:
        placement = replace(placement, devices=_indices(device))
    if conflict := _conflict(placement, settings):
        raise UsageError(conflict)
    return placement


def _indices(device: int | str | Sequence[int]) -> tuple[int, ...]:
    parts = device if isinstance(device, list | tuple | range) else str(device).split(",")
    try:
        indices = tuple(int(str(part)) for part in parts)
    except ValueError:
        indices = ()
    if not indices or len(indices) > MOST_JOBS:
        raise UsageError(f"device must be an integer, a list such as 0,2, or all, not {device!r}")
    ((commonest, count),) = Counter(indices).most_common(1)
    if count > 1:
        raise UsageError(f"device {commonest} is listed twice: it can time one kernel at a time")
    return indices


def _conflict(placement: Placement, settings: Settings) -> str | None:
    several, on_ray = placement.all_devices or len(placement.devices) > 1, placement.ray is not None
    if placement.jobs is not None:
        if not isinstance(placement.jobs, int) or not 1 <= placement.jobs <= MOST_JOBS:
            return f"--jobs must be a whole number from 1 to {MOST_JOBS}, not {placement.jobs!r}"
        if placement.jobs > 1 and settings.timed:
            return (
                "--jobs would time several kernels at once on one device: "
                "use it with --mode sim or --test precision, or use --device all"
            )
        if on_ray and not settings.simulated:
            return "on a cluster, --jobs counts simulators: Ray gives each device one worker"
    if settings.simulated and (several or placement.replicate):
        return "a simulator has no devices to choose among: --jobs N runs it in parallel"
    if on_ray and settings.capture:
        return (
            "--capture writes on the machine that runs the case, so it does not go with --ray: "
            "add it to the failure's rerun command there"
        )
    if on_ray and placement.devices:
        return "Ray chooses the devices: narrow them with --accelerator-type, not --device"
    if placement.accelerator_types and not on_ray:
        return "--accelerator-type chooses among a cluster's nodes: add --ray ADDRESS"
    if placement.replicate and not (several or on_ray):
        return "--replicate runs every case on each device: add --device all, a list, or --ray"
    return None
