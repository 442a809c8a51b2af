"""What a replay found."""

from dataclasses import dataclass, field

from hwbench.results.records import BAD_STATUSES, Result


@dataclass(frozen=True)
class Difference:
    """One buffer against what was expected of it."""

    name: str
    compared: int
    """In bytes, like the next two."""
    differing: int = 0
    ignored: int = 0
    where: tuple[str, ...] = ()


@dataclass
class Outcome:
    result: Result
    differences: list[Difference] = field(default_factory=list)
    allowed: str = "bound"
    """What bytes that differ were held to."""

    @property
    def verdict(self) -> str:
        status = self.result.status
        if status != "passed":
            return {"failed": "DIFFERENT"}.get(status, status.upper())
        if any(found.differing for found in self.differences):
            return f"WITHIN {self.allowed.upper()}"
        return "IDENTICAL"

    @property
    def exit_status(self) -> int:
        return (
            0 if self.result.status == "passed" else 1 if self.result.status in BAD_STATUSES else 2
        )
