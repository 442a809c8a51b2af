"""Spells out the command line that repeats a run."""

import shlex
from collections.abc import Iterable, Mapping, Sequence

from hwbench.core.settings import Settings


def command_line(
    settings: Settings, settled: Mapping[str, object], **selected: Sequence[str]
) -> str:
    """`settled` is what the run chose where the settings were open, such as the backend.

    `selected` gives the values of each repeatable option, such as `case=[...]`.
    """
    words = ["hwbench", "run"]
    for name, given in vars(settings).items():
        value = given if settled.get(name) is None else settled[name]
        # Like the files for results, the folder for captures is no part of what is repeated.
        if value == getattr(Settings, name) or name == "capture":
            continue
        if name == "tolerance":
            words += _options(vars(value).items())
        else:
            words += [f"--{name}"] if value is True else _options([(name, value)])
    return shlex.join(words + option_words(selected))


def option_words(repeated: Mapping[str, Sequence[str]]) -> list[str]:
    return _options((name, value) for name, values in repeated.items() for value in values)


def _options(pairs: Iterable[tuple[str, object]]) -> list[str]:
    return [word for name, value in pairs for word in (f"--{name}", str(value))]
