"""Where in a kernel's source something happened."""

import sys
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

RUNTIME = "_simulator"
"""The name by which rewritten code reaches the engine, and by which its frames are known."""

Site = tuple[str, int, str, int]
"""The file and line in the innermost function of the user's, and then in the kernel itself."""


def current_site(kernel: CodeType) -> Site:
    frame: FrameType | None = sys._getframe(1)
    inner = None
    while frame is not None:
        code = frame.f_code
        if RUNTIME in code.co_freevars:
            if inner is None and not frame.f_globals.get("__name__", "").startswith("triton."):
                inner = code.co_filename, frame.f_lineno
            if code is kernel:
                outer = code.co_filename, frame.f_lineno
                return (inner or outer) + outer
        frame = frame.f_back
    return (kernel.co_filename, kernel.co_firstlineno) * 2


@cache
def spelt(site: Site) -> str:
    inner, outer = (f"{Path(file).name}:{line}" for file, line in (site[:2], site[2:]))
    return inner if inner == outer else f"{inner} (called from {outer})"
