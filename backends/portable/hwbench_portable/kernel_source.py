"""The text that Triton would compile for a function."""

import ast
import inspect
import textwrap
from functools import cache
from typing import Any


def source_of(wrapper: Any) -> str:
    """From `def` on. The JIT reads it when it decorates, and the file may have changed since."""
    return getattr(wrapper, "src", None) or _from_file(getattr(wrapper, "fn", wrapper))


@cache
def _from_file(function: Any) -> str:
    text = textwrap.dedent(inspect.getsource(function))
    (definition,) = ast.parse(text).body
    return "\n".join(text.split("\n")[definition.lineno - 1 :])
