"""The errors that hwbench raises on purpose, and the wording they share."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """The request or the environment is wrong. The command prints the message and exits 2."""

    @staticmethod
    def unknown(kind: str, name: object, valid: Iterable[str]) -> "UsageError":
        """The error for a name that does not exist, with the nearest ones that do."""
        choices = list(valid)
        nearest = difflib.get_close_matches(str(name).lower(), choices, n=3)
        guess = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
        return UsageError(f"unknown {kind} {name!r}.{guess} Valid: {', '.join(choices) or 'none'}")


unknown = UsageError.unknown


class Unavailable(UsageError):
    """A device or a kernel cannot be used here. The message says why, and what to install."""


class KernelFault(Exception):
    """The kernel did something wrong, which makes its result `failed`."""

    cause: str | None = None
    """The likely reason, in words that are the same for every failure that has it."""


class KernelCrash(Exception):
    """The kernel raised the exception that is this one's cause: its result is `crashed`."""


class Declined(Exception):
    """The kernel does not take this case, which makes its result `unsupported`."""


def describe(error: BaseException) -> str:
    """An exception on one line."""
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message[:500]}" if message else type(error).__name__
