"""Cases, and the ids that name them: `rms_norm[rows=32,cols=4096,dtype=float16]`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

_RESERVED = re.compile(r"[%,\[\]\s\x00-\x1f\x7f-\x9f\udc80-\udcff]")


@dataclass(frozen=True)
class Case:
    """An op and a value for each of its parameters, read as `case["rows"]`."""

    id: str
    op: str
    parameters: Mapping[str, Any] = field(compare=False)

    def __getitem__(self, name: str) -> Any:
        return self.parameters[name]


def as_op_name(text: str) -> str:
    """One that an id can begin with."""
    return re.sub(r"\W+", "_", text.strip("<>"))


def escaped(text: str) -> str:
    """As it stands in an id: what would break one is written as in a URL, such as %2C."""
    return _RESERVED.sub(lambda found: quote(found[0], errors="surrogateescape"), text)


def unescaped(text: str) -> str:
    return unquote(text, errors="surrogateescape")
