"""The errors that hwbench raises on purpose, and the wording they share."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """The request or the environment is wrong. The command prints the message and exits 2."""


class Unavailable(UsageError):
    """A device or a kernel cannot be used here. The message says why, and what to install."""


class KernelFault(Exception):
    """The kernel did something wrong, which makes its result `failed`."""


class BrokenReference(Exception):
    """An op's reference raised, so nothing is known about the kernel."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """The error for a name that does not exist, with the nearest ones that do."""
    choices = list(valid)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=3)
    guess = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    return UsageError(f"unknown {kind} {name!r}.{guess} Valid: {', '.join(choices) or 'none'}")


def describe(error: BaseException) -> str:
    """An exception on one line."""
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message[:500]}" if message else type(error).__name__
