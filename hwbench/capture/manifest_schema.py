"""What a manifest may hold, key by key. docs/replay.md describes the format."""

import math
import re
from functools import partial
from typing import Annotated, Any

from pydantic import Discriminator, Field, PlainValidator, Tag

from hwbench.capture.manifest import ROLES, VERSION
from hwbench.core.dtypes import DTYPES
from hwbench.core.errors import UsageError
from hwbench.core.parameters import read_choice, read_size
from hwbench.formats.yaml_file import (
    Placed,
    PlacedError,
    Scalar,
    Text,
    WithTolerance,
    YamlMap,
    YamlModel,
    listing,
    read_by,
)

MOST_ITEMS = 1024
MOST_IGNORED = 64
_MOST_AXES = 16
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,99}|0[xX][0-9a-fA-F]{1,16})")
_WORDS = {
    **dict.fromkeys(["null", "none", "~"]),
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    ".inf": math.inf,
    "-.inf": -math.inf,
    ".nan": math.nan,
}


def read_integer(name: str, text: str, valid: range | None = None) -> int:
    if not _INTEGER.fullmatch(text) or (valid and int(text, 0) not in valid):
        limits = f" from {valid[0]} to {valid[-1]}" if valid else ""
        raise UsageError(f"{name} must be a whole number{limits}, not {text!r}")
    return int(text, 0)


def read_scalar(text: Scalar) -> Any:
    if text.quoted is not None:
        return text.quoted
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    try:
        # YAML reads 010 as eight.
        if not re.fullmatch(r"[-+]?\d+", text):
            return float(text)
    except ValueError:
        if text[0].isalpha():
            return str(text)
    raise PlacedError(text, f"write {text} as a number such as 0.001 or 1e-3, or quote it")


def _size(of: str) -> PlainValidator:
    return read_by(partial(read_size, f"each size in the list `{of}`"))


def _integer(name: str, valid: range | None = None) -> PlainValidator:
    return read_by(partial(read_integer, name, valid=valid))


class SpanEntry(YamlModel):
    first: Annotated[Text, Field(alias="from")]
    to: Text


class RegionEntry(YamlModel):
    """Its numbers are read once the buffer's shape is known."""

    axis: Text
    at: Annotated[
        list[
            Annotated[
                Annotated[SpanEntry, Tag("a range")] | Annotated[Text, Tag("a position")],
                Discriminator(lambda at: "a range" if isinstance(at, YamlMap) else "a position"),
            ]
        ],
        listing(range(MOST_IGNORED + 1)),
    ]


class BufferEntry(WithTolerance):
    role: Annotated[str, read_by(partial(read_choice, "role", choices=ROLES))]
    dtype: Annotated[str, read_by(partial(read_choice, "dtype", choices=list(DTYPES)))]
    shape: Annotated[list[Annotated[int, _size("shape")]], listing(range(_MOST_AXES + 1))]
    file: Text | None = None
    expected: Text | None = None
    ignore: Annotated[
        Annotated[list[RegionEntry], listing(range(MOST_IGNORED + 1)), Tag("ignore")]
        | Annotated[Text, Tag("a word")],
        Discriminator(lambda given: "a word" if isinstance(given, Scalar) else "ignore"),
    ] = Field(default_factory=list)

    @classmethod
    def key_kind(cls) -> str:
        return "buffer key"


class LaunchEntry(YamlModel):
    grid: Annotated[list[Annotated[int, _size("grid")]], listing(range(1, 4))]
    block: Annotated[list[Annotated[int, _size("block")]], listing(range(1, 4))]
    arguments: Annotated[
        list[Annotated[Placed, PlainValidator(lambda given: given)]],
        listing(range(1, MOST_ITEMS + 1)),
    ]
    shared_bytes: Annotated[int, _integer("shared_bytes", range(2**31))] = 0

    @classmethod
    def key_kind(cls) -> str:
        return "launch key"


_Value = Annotated[Any, read_by(read_scalar)]
_Values = Annotated[
    Annotated[tuple[_Value, ...], listing(range(MOST_IGNORED + 1)), Tag("a list")]
    | Annotated[_Value, Tag("a value")],
    Discriminator(lambda given: "a list" if isinstance(given, list) else "a value"),
]


class ManifestFile(WithTolerance):
    version: Text
    buffers: Annotated[dict[Text, BufferEntry], Field(max_length=MOST_ITEMS)]
    scalars: Annotated[dict[Text, _Values], Field(max_length=MOST_ITEMS, default_factory=dict)]
    launch: LaunchEntry | None = None
    op: Text | None = None
    case: Text | None = None
    seed: Annotated[int, _integer("seed")] = 0
    draw: Annotated[int, _integer("draw", range(2**31))] = 0
    kernel: Text | None = None
    defined_by: Text | None = None

    @classmethod
    def check_version(cls, given: YamlMap) -> None:
        if (version := given[Scalar("version")]) != str(VERSION):
            raise PlacedError(
                version,
                f"this hwbench reads captures of version {VERSION}, not {version}: "
                "a later version needs a newer hwbench-kernels",
            )
