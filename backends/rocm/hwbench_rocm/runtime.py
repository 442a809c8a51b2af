"""hipRTC and HIP's module API, through ctypes."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_uint, c_void_p
from functools import cache
from pathlib import Path

from hwbench import Unavailable, UsageError
from hwbench_rocm.programs import Argument, HipProgram, Sides, packed

# hipRTC has these built in, and finds no file for them unless ROCm's headers are installed.
_BUILT_IN_HEADERS = (b"hip/hip_runtime.h", b"hip/hip_fp16.h")


@cache
def library(name: str) -> ctypes.CDLL:
    """The copy that torch has loaded. Another would know nothing of torch's streams."""
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    loaded = {Path(line.split(maxsplit=5)[-1]) for line in lines}
    found = [path for path in loaded if path.name.startswith(f"lib{name}.so")]
    # torch may not have loaded hipRTC yet, but it lies beside the runtime.
    for runtime in (path for path in loaded if path.name.startswith("libamdhip64.so")):
        found += sorted(runtime.parent.glob(f"lib{name}.so*"))
    if not found:
        raise Unavailable(f"torch has loaded no lib{name}: reinstall its ROCm build")
    return ctypes.CDLL(str(found[0]))


def compile_program(
    program: HipProgram, architecture: str, checks: str = ""
) -> tuple[bytes, bytes]:
    """The code object, and the entry point's name in it. `checks` follows the source."""
    rtc, handle, entry = library("hiprtc"), c_void_p(), program.entry.encode()
    headers = _strings([b"\n"] * len(_BUILT_IN_HEADERS)), _strings(_BUILT_IN_HEADERS)
    source, name = program.path.read_bytes() + checks.encode(), program.path.name.encode()
    _call(rtc, "hiprtcCreateProgram", byref(handle), source, name, len(_BUILT_IN_HEADERS), *headers)
    try:
        _call(rtc, "hiprtcAddNameExpression", handle, entry)
        options = [*program.options(), "-O3", f"--offload-arch={architecture}"]
        if rtc.hiprtcCompileProgram(handle, len(options), _strings([o.encode() for o in options])):
            log = _fetched(rtc, "hiprtcGetProgramLog", handle).decode(errors="replace")
            fault = "does not take these arguments" if checks else "does not compile"
            raise UsageError(f"{program.path.name} {fault}: {log.strip(chr(0))[:2000]}")
        lowered = c_char_p()
        _call(rtc, "hiprtcGetLoweredName", handle, entry, byref(lowered))
        return _fetched(rtc, "hiprtcGetCode", handle), lowered.value or entry
    finally:
        rtc.hiprtcDestroyProgram(byref(handle))


class Function:
    """A kernel, loaded on the current device."""

    def __init__(self, code: bytes, name: bytes) -> None:
        # HIP reads the code when it is first launched, so it has to outlive this call.
        self._code, self._hip = code, library("amdhip64")
        module, self._handle = c_void_p(), c_void_p()
        _call(self._hip, "hipModuleLoadData", byref(module), code)
        _call(self._hip, "hipModuleGetFunction", byref(self._handle), module, name)

    def launch(
        self, grid: Sides, block: Sides, arguments: Sequence[Argument], lds: int, stream: int
    ) -> None:
        values = _strings([packed(argument) for argument in arguments])
        sizes = map(c_uint, (*grid, *block, lds))
        _call(
            self._hip, "hipModuleLaunchKernel", self._handle, *sizes, c_void_p(stream), values, None
        )


def _strings(items: Sequence[bytes]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(items))(*items)


def _fetched(rtc: ctypes.CDLL, getter: str, handle: c_void_p) -> bytes:
    size = c_size_t()
    _call(rtc, f"{getter}Size", handle, byref(size))
    data = ctypes.create_string_buffer(size.value)
    _call(rtc, getter, handle, data)
    return data.raw


def _call(owner: ctypes.CDLL, function: str, *arguments: object) -> None:
    if status := getattr(owner, function)(*arguments):
        is_rtc = function.startswith("hiprtc")
        explain = owner.hiprtcGetErrorString if is_rtc else owner.hipGetErrorString
        explain.restype = c_char_p
        if not is_rtc:
            # HIP keeps the error, and torch would report it after its own next launch.
            owner.hipGetLastError()
        raise RuntimeError(f"{function} failed with {status}: {explain(status).decode()}")
