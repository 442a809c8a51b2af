"""Reads YAML that people write into pydantic models, with the file and line in every error.

YAML's guesses, such as eight for 010, are never made: a scalar is text until its field reads it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from hwbench.core.errors import UsageError, unknown
from hwbench.core.parameters import read_number
from hwbench.core.settings import Tolerance

MOST_BYTES = 1 << 20
_MOST_VALUES = 2_000_000


class Placed:
    place: str
    """FILE:LINE"""
    size: int = 1
    """How many values it holds, with aliases written out."""


class Scalar(Placed, str):
    quoted: str | None
    """Exactly what stood between the quotes, if it had any."""


class YamlList(Placed, list[Any]):
    pass


class YamlMap(Placed, dict[Scalar, Any]):
    pass


class PlacedError(UsageError):
    def __init__(self, value: Placed, message: str) -> None:
        super().__init__(f"{value.place}: {message}")


@contextmanager
def at(value: Placed) -> Iterator[None]:
    """Gives an error inside the block this value's file and line."""
    try:
        yield
    except PlacedError:
        raise
    except UsageError as error:
        raise PlacedError(value, str(error)) from None


def single(value: Placed) -> Scalar:
    if not isinstance(value, Scalar) or not value:
        raise PlacedError(value, "expected a single value here")
    return value


def read_by(read: Callable[[Scalar], Any]) -> PlainValidator:
    def validate(value: Placed) -> Any:
        with at(value):
            return read(single(value))

    return PlainValidator(validate)


def listing(lengths: range) -> BeforeValidator:
    """For a list, for which a single value may stand."""

    def validate(value: Placed) -> list[Any]:
        items = value if isinstance(value, YamlList) else [value]
        if len(items) not in lengths:
            limits = f"list from {lengths[0]:,} to {lengths[-1]:,} values here"
            raise PlacedError(value, limits if items else "this list is empty")
        return items

    return BeforeValidator(validate)


Text = Annotated[Scalar, PlainValidator(single)]


class YamlModel(BaseModel):
    _given: YamlMap

    @classmethod
    def key_kind(cls) -> str:
        """What an unknown key is called."""
        return "key"

    @model_validator(mode="wrap")
    @classmethod
    def _with_known_keys(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(given, YamlMap):
            raise PlacedError(given, "expected `name: value` pairs here")
        # First, since a later version may have keys that this one lacks.
        if "version" in given:
            cls.check_version(given)
        if cls.model_config.get("extra") != "allow":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            require_keys(given, cls.key_kind(), known)
        model = validate(given)
        model._given = given
        return model

    @classmethod
    def check_version(cls, given: YamlMap) -> None:
        pass

    @property
    def given(self) -> YamlMap:
        """As it was written."""
        return self._given


def _tolerance_part(name: str) -> PlainValidator:
    def read(text: str) -> float:
        number = read_number(name, text)
        Tolerance.given(**{"rtol": None, "atol": None, name: number})
        return number

    return read_by(read)


class WithTolerance(YamlModel):
    rtol: Annotated[float | None, _tolerance_part("rtol")] = None
    atol: Annotated[float | None, _tolerance_part("atol")] = None


def require_keys(given: YamlMap, kind: str, known: list[str]) -> None:
    for key in given:
        if key not in known:
            raise PlacedError(key, str(unknown(kind, key, known)))


Model = TypeVar("Model", bound=YamlModel)


def read_yaml(path: Path, model: type[Model], kind: str) -> Model:
    """`kind` is what messages call the file."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise UsageError(f"{path}: a {kind} may be at most 1 MiB")
        if (root := yaml.compose(path.read_bytes(), yaml.SafeLoader)) is None:
            raise UsageError(f"{path}: the file is empty")
        document = _placed(root, path, {})
        return model.model_validate(document, context=path)
    except ValidationError as error:
        raise _explained(error.errors()[0], document, kind) from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise UsageError(f"{path}:{mark.line + 1 if mark else 1}: not YAML: {cause}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path}: not UTF-8 text ({str(error).splitlines()[0]})") from None
    except RecursionError:
        raise UsageError(f"{path}: it is nested too deeply, or an alias contains itself") from None
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None


def _explained(error: ErrorDetails, document: Placed, kind: str) -> UsageError:
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, PlacedError):
        return cause
    value = error["input"] if isinstance(error["input"], Placed) else document
    *owners, field = (f"a {kind}", *(part for part in error["loc"] if isinstance(part, str)))
    in_a_list = any(isinstance(part, int) for part in error["loc"][-2:-1])
    messages = {
        "missing": f"{'this entry' if in_a_list else (owners or [field])[-1]} needs `{field}:`",
        "dict_type": "expected `name: value` pairs here",
        "list_type": f"`{field}:` needs a list",
    }
    return PlacedError(value, str(cause or messages.get(error["type"], f"{field}: {error['msg']}")))


def _placed(node: yaml.Node, path: Path, seen: dict[yaml.Node, Placed]) -> Placed:
    """An alias is the same object as its anchor, so it takes no room."""
    if node in seen:
        return seen[node]
    value: Placed
    if isinstance(node, yaml.ScalarNode):
        value = Scalar(node.value.strip())
        value.quoted = node.value if node.style else None
    elif isinstance(node, yaml.SequenceNode):
        value = YamlList(_placed(item, path, seen) for item in node.value)
        value.size += sum(item.size for item in value)
    else:
        value = _merged([[_placed(part, path, seen) for part in pair] for pair in node.value])
        value.size += sum(item.size for item in value.values())
    value.place = f"{path}:{node.start_mark.line + 1}"
    if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
        raise PlacedError(value, f"the tag {node.tag} is not allowed")
    if value.size > _MOST_VALUES:
        raise PlacedError(value, f"its aliases expand to more than {_MOST_VALUES:,} values")
    return seen.setdefault(node, value)


def _merged(pairs: list[list[Placed]]) -> YamlMap:
    own: dict[Scalar, Placed] = {}
    for key, value in pairs:
        if (name := single(key)) in own:
            line = next(other for other in own if other == name).place.rpartition(":")[2]
            raise PlacedError(key, f"duplicate key {name!r}: it is also on line {line}")
        own[name] = value
    merged, bases = YamlMap(), own.pop(Scalar("<<"), YamlList())
    for base in reversed(bases) if isinstance(bases, YamlList) else [bases]:
        if not isinstance(base, YamlMap):
            raise PlacedError(base, "expected `name: value` pairs here")
        merged.update(base)
    merged.update(own)
    return merged
