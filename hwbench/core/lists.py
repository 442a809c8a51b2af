"""An argument or an output may be a list of tensors. Item i of `blobs` is called `blobs[i]`."""

from collections.abc import Mapping
from typing import Any


def flattened(named: Mapping[str, Any]) -> dict[str, Any]:
    """With an entry for each item of a list."""
    flat = {}
    for name, value in named.items():
        if isinstance(value, list):
            flat.update({f"{name}[{at}]": item for at, item in enumerate(value)})
        else:
            flat[name] = value
    return flat


def regrouped(flat: Mapping[str, Any]) -> dict[str, Any]:
    """With the items of each list together again."""
    named: dict[str, Any] = {}
    for name, value in flat.items():
        if whole_name(name) == name:
            named[name] = value
        else:
            named.setdefault(whole_name(name), []).append(value)
    return named


def substituted(named: Mapping[str, Any], flat: Mapping[str, Any]) -> dict[str, Any]:
    """With each value, or item of a list, replaced by its entry in `flat` if it has one."""
    return {
        name: [flat.get(f"{name}[{at}]", item) for at, item in enumerate(value)]
        if isinstance(value, list)
        else flat.get(name, value)
        for name, value in named.items()
    }


def whole_name(name: str) -> str:
    """Of the argument or output that a tensor is, or is an item of."""
    return name.partition("[")[0]
