"""What simulation can know about speed, with no time invented."""

from hwbench.results.records import Result

TRAFFIC_FIGURES = ("traffic", "uncoalesced", "idle")
TRAFFIC_LEGEND = (
    "traffic: bytes loaded and stored, over the least that the op needs. uncoalesced: the accesses "
    "whose lanes are not neighbours in memory. idle: the lanes that were masked off."
)


def traffic_figures(result: Result) -> list[float | None]:
    """A ratio and two shares, each None if it was not counted."""
    if not (seen := result.traffic):
        return [None] * len(TRAFFIC_FIGURES)
    return [
        _ratio(seen.bytes_loaded + seen.bytes_stored, seen.least_bytes),
        _ratio(seen.uncoalesced_accesses, seen.accesses),
        _ratio(seen.idle_lanes, seen.lanes),
    ]


def traffic_cells(result: Result) -> list[str]:
    moved, *shares = traffic_figures(result)
    return ["" if moved is None else f"{moved:.2f}×", *map(_percent, shares)]


def _ratio(part: int | None, whole: int | None) -> float | None:
    return part / whole if part is not None and whole else None


def _percent(share: float | None) -> str:
    """0% means none at all."""
    return "" if share is None else "<1%" if 0 < share < 0.01 else f"{share:.0%}"
