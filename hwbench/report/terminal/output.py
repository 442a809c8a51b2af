"""Printing in which a user's text stays text."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from hwbench.core.text import visible

WIDTH = 100


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    made.width = min(made.width, WIDTH) if made.is_terminal else WIDTH
    return made


def plain(text: str, style: str = "") -> Text:
    """Text whose control characters are shown, not obeyed."""
    return Text(visible(text), style)


def line(text: str | Text, style: str = "", stderr: bool = False) -> None:
    """Never broken by us, so that an id or a command can be copied from it."""
    console(stderr).print(_as_text(text), style=style, soft_wrap=True)


def table(headers: Iterable[str], rows: Iterable[Iterable[str | Text]]) -> None:
    made = Table(box=None, pad_edge=False)
    for header in headers:
        made.add_column(header, overflow="fold")
    for row in rows:
        made.add_row(*map(_as_text, row))
    console().print(made)


def _as_text(text: str | Text) -> Text:
    return text if isinstance(text, Text) else plain(text)
