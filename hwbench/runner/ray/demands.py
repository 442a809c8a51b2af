"""What to ask Ray for: one demand for each worker that a cluster's nodes can hold."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hwbench.core.errors import UsageError, unknown
from hwbench.runner.placement import Placement

Resources = Mapping[str, float]
_ACCELERATORS = ("GPU", "NPU")
_TYPE = "accelerator_type:"
# Ray's own way to ask for a kind of node: a share too small to keep anyone else off it.
_TOKEN = 0.001


@dataclass(frozen=True)
class Demand:
    resource: str
    resources: Resources

    def fits(self, node: Resources) -> bool:
        return all(node.get(name, 0) >= amount for name, amount in self.resources.items())

    def __str__(self) -> str:
        return " and ".join(name for name in self.resources)


def demands_by_pool(
    nodes: Sequence[Resources], placement: Placement, accelerator: bool | None, simulated: bool
) -> dict[str, list[Demand]]:
    """The demands by pool of like devices. `accelerator` is None if no backend was named."""
    nodes = _of_types(nodes, placement.accelerator_types)
    found: dict[str, list[Demand]] = {}
    if simulated:
        found = _simulators(nodes, placement)
    elif accelerator is not False:
        found = _accelerators(nodes)
    if not found and not simulated and not accelerator:
        found = _processors(nodes)
    if not found:
        wanted = " or ".join(_ACCELERATORS) if accelerator and not simulated else "CPU"
        hint = "" if wanted == "CPU" else ". To check kernels without one, use --mode sim"
        raise UsageError(f"no node of the Ray cluster has a {wanted}{hint}")
    return found


def _of_types(nodes: Sequence[Resources], types: Sequence[str]) -> Sequence[Resources]:
    present = sorted({name for node in nodes for name in _types_of(node)})
    for name in types:
        if name not in present:
            raise unknown("accelerator type in this Ray cluster", name, present)
    return [node for node in nodes if not types or set(types) & set(_types_of(node))]


def _simulators(nodes: Sequence[Resources], placement: Placement) -> dict[str, list[Demand]]:
    demands = [
        Demand("CPU", {"CPU": 1, **(_kind(node) if placement.accelerator_types else {})})
        for node in nodes
        for _ in range(int(node.get("CPU", 0)))
    ]
    return {"CPU": demands[: placement.jobs]} if demands else {}


def _accelerators(nodes: Sequence[Resources]) -> dict[str, list[Demand]]:
    found = defaultdict(list)
    for node in nodes:
        for resource in _ACCELERATORS:
            for _ in range(int(node.get(resource, 0))):
                pool = f"{resource} {_type_of(node) or _address(node)}"
                found[pool].append(Demand(resource, {resource: 1, **_kind(node)}))
    return dict(sorted(found.items()))


def _processors(nodes: Sequence[Resources]) -> dict[str, list[Demand]]:
    """One worker on each machine, with all of its cores: they are one device."""
    machines = {
        _address(node): Demand("CPU", {"CPU": node["CPU"], _address(node): _TOKEN})
        for node in nodes
        if node.get("CPU", 0) >= 1
    }
    return {"CPU": list(machines.values())} if machines else {}


def _kind(node: Resources) -> Resources:
    """A node whose accelerator Ray does not know is a kind of its own."""
    return {_TYPE + name if (name := _type_of(node)) else _address(node): _TOKEN}


def _types_of(node: Resources) -> list[str]:
    return sorted(name.removeprefix(_TYPE) for name in node if name.startswith(_TYPE))


def _type_of(node: Resources) -> str | None:
    """The most exact: an operator may add A100-80G beside the A100 that Ray finds."""
    return max(_types_of(node), key=len, default=None)


def _address(node: Resources) -> str:
    return next(name for name in node if name.startswith("node:") and "__" not in name)
