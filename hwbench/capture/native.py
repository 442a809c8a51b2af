"""A user's own entry point in a device's language, as a function of a capture's buffers."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hwbench.capture.manifest import Manifest
from hwbench.core.device import Device
from hwbench.core.errors import UsageError, unknown
from hwbench.core.lists import flattened, whole_name

# An entry may have colons of its own, as in `blur::rows<float>`.
_NAME = re.compile(r"(.+\.(?:cu|hip))(?::(.*))?")


def is_native(kernel: str) -> bool:
    return bool(_NAME.fullmatch(kernel))


def located(kernel: str, manifest: Manifest) -> tuple[Path, str]:
    """The file and its entry point."""
    match = _NAME.fullmatch(kernel)
    assert match is not None
    path = Path(match[1]).expanduser()
    if not match[2]:
        raise UsageError(f"name the entry point too, as {match[1]}:ENTRY")
    if not path.is_file():
        raise unknown(
            "kernel file", match[1], sorted(map(str, path.parent.glob(f"*{path.suffix}")))
        )
    if manifest.launch is None:
        raise UsageError(f"{manifest.path}: {path.name} needs `launch:`, with its grid and block")
    return path, match[2]


def load_native(kernel: str, manifest: Manifest, device: Device) -> Callable[..., None]:
    start, launch = device.load_source(*located(kernel, manifest)), manifest.launch
    assert launch is not None

    def call(**given: Any) -> None:
        given = flattened(given)
        if any(getattr(value, "requires_grad", False) for value in given.values()):
            raise NotImplementedError("an entry point carries no gradient")
        arguments = [given[item] if isinstance(item, str) else item for item in launch.arguments]
        start(launch.grid, launch.block, arguments, launch.shared_bytes)

    # A kernel that names the outputs receives them allocated.
    outputs = {whole_name(name) for name, b in manifest.buffers.items() if b.role == "output"}
    named = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in outputs
    ]
    rest = inspect.Parameter("_others", inspect.Parameter.VAR_KEYWORD)
    vars(call)["__signature__"] = inspect.Signature([*named, rest])
    return call
