"""Reads YAML that people write.

It works on the parser's nodes and constructs nothing: every scalar stays text until its reader says
what it is, each error has its line, and an alias is never expanded.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from hwbench.core.errors import UsageError, unknown
from hwbench.core.parameters import read_number
from hwbench.core.settings import Tolerance

MOST_BYTES = 1 << 20
TOLERANCE_KEYS = ("rtol", "atol")
# A key's node and its value's node, by the key's text.
Fields = dict[str, tuple[Node, Node]]


@contextmanager
def composed(path: Path, kind: str) -> Iterator[Node]:
    """The file's root. It is read inside the block, where an alias may still prove endless."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise UsageError(f"{path}: a {kind} may be at most 1 MiB")
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
        if root is None:
            raise UsageError(f"{path}: the file is empty")
        yield root
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise UsageError(f"{path}:{mark.line + 1 if mark else 1}: not YAML: {cause}") from None
    except yaml.YAMLError as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"{path}: not UTF-8 text ({cause})") from None
    except RecursionError:
        raise UsageError(f"{path}: it is nested too deeply, or an alias contains itself") from None
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None


def items_of(node: Node) -> list[Node]:
    """A list's items. A single value stands for a list of one."""
    return node.value if isinstance(node, SequenceNode) else [node]


class YamlReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._fields_seen: dict[Node, Fields] = {}

    def _fields(self, node: Node) -> Fields:
        if node in self._fields_seen:
            return self._fields_seen[node]
        if not isinstance(node, MappingNode):
            raise self._error(node, "expected `name: value` pairs here")
        self._require_plain(node)
        own: Fields = {}
        for key, value in node.value:
            name = self._text(key)
            if name in own:
                first = own[name][0].start_mark.line + 1
                raise self._error(key, f"duplicate key {name!r}: it is also on line {first}")
            own[name] = key, value
        merged: Fields = {}
        if "<<" in own:
            bases = own.pop("<<")[1]
            for base in reversed(bases.value) if isinstance(bases, SequenceNode) else [bases]:
                merged.update(self._fields(base))
        self._fields_seen[node] = {**merged, **own}
        return self._fields_seen[node]

    def _only(self, fields: Fields, kind: str, valid: Sequence[str]) -> None:
        for name, (key, _) in fields.items():
            if name not in valid:
                raise self._error(key, str(unknown(kind, name, valid)))

    def _text(self, node: Node) -> str:
        self._require_plain(node)
        if not isinstance(node, ScalarNode) or not node.value.strip():
            raise self._error(node, "expected a single value here")
        return node.value.strip()

    def _tolerance(self, fields: Fields) -> Tolerance | None:
        given: dict[str, float] = {}
        tolerance = None
        for name in (name for name in TOLERANCE_KEYS if name in fields):
            text = self._text(fields[name][1])
            with self._at(fields[name][1]):
                given[name] = read_number(name, text)
                tolerance = Tolerance.given(given.get("rtol"), given.get("atol"))
        return tolerance

    def _require_plain(self, node: Node) -> None:
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise self._error(node, f"the tag {node.tag} is not allowed")

    @contextmanager
    def _at(self, node: Node) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise self._error(node, str(error)) from None

    def _error(self, node: Node, message: str) -> UsageError:
        return UsageError(f"{self._place(node)}: {message}")

    def _place(self, node: Node) -> str:
        return f"{self.path}:{node.start_mark.line + 1}"
