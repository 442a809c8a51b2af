"""Cases as the user names them: by id or by parameters, which may point into a file of weights."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hwbench.core.case import Case, escaped
from hwbench.core.errors import UsageError
from hwbench.core.op import Op
from hwbench.core.parameters import make_case, read_parameters
from hwbench.plugins.registry import registry

_ID = re.compile(r"\s*(\w+)\s*(?:\[([^\[\]]*)\])?\s*")


def resolve_case(op: Op, given: Mapping[str, Any], folder: Path | None = None) -> Case:
    """As `make_case`, with the sizes of any tensor that it names. Files are found from `folder`."""
    read = read_parameters(op, given)
    if op.from_gguf and (read.get("gguf") or read.get("tensor")):
        # The gguf package is slow to load.
        from hwbench.plan.gguf_cases import file_of, settled

        if folder and read.get("gguf"):
            read["gguf"] = escaped(str(folder / file_of(read)))
        read = settled(op, read)
    return make_case(op, read)


def op_named_in(text: str) -> str:
    """The name that a case's id begins with."""
    return text.partition("[")[0].strip()


def parse_case(
    text: str, folder: Path | None = None, find_op: Callable[[str], Op] | None = None
) -> Case:
    malformed = UsageError(f"malformed case id {text!r}: write it as op[name=value,name=value]")
    match = _ID.fullmatch(text)
    if not match:
        raise malformed
    op = (find_op or registry().op)(match[1])
    given: dict[str, str] = {}
    for item in filter(str.strip, (match[2] or "").split(",")):
        name, _, value = (part.strip() for part in item.partition("="))
        if not name or not value:
            raise malformed
        if name in given:
            raise UsageError(f"case id {text!r} gives {name} twice")
        given[name] = value
    return resolve_case(op, given, folder)
