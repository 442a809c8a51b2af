"""What passes between Python and the simulator's C++, as launch.h has it."""

import ctypes
from ctypes import c_int64, c_uint64, c_void_p
from enum import IntEnum

PIECE_BYTES = 4096
Kind = IntEnum("Kind", "LOAD STORE ATOMIC POLL", start=0)
Space = IntEnum("Space", "NOWHERE LOCALS VARIABLES DYNAMIC_LDS STATIC_LDS", start=-5)
Outcome = IntEnum(
    "Outcome",
    "FINISHED AGAIN FAILED UNSUPPORTED OUTSIDE BAD_INDEX RACE DEADLOCK OTHER_ADDRESS OTHER_RESULT",
    start=0,
)


def _numbers(names: str) -> list[tuple[str, type]]:
    return [(name, c_uint64) for name in names.split()]


class Extent(ctypes.Structure):
    _fields_ = _numbers("start end position watched watched_at_first stored")


class Site(ctypes.Structure):
    _fields_ = _numbers("code block thread kind")


class Spot(ctypes.Structure):
    _fields_ = tuple((name, c_int64) for name in ("space", "offset", "bytes"))


class HostLaunch(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64 * 3) for name in ("grid", "block")),
        *_numbers("lanes dynamic_bytes"),
        ("arguments", ctypes.c_char_p),
        ("tensor_of_argument", ctypes.POINTER(c_int64)),
        ("argument_count", c_uint64),
        ("tensors", ctypes.POINTER(Extent)),
        *_numbers("tensor_count tensor_bytes variables_watched results has_result"),
        *_numbers("backwards poison poisoned_reads trace trace_room trace_length"),
        *_numbers("bytes_loaded bytes_stored handed_over undefined_reads"),
        ("undefined_site", Site),
        ("undefined_spot", Spot),
        ("outcome", c_uint64),
        ("site", Site),
        ("earlier", Site),
        ("lacks_acquire", c_uint64),
        ("spot", Spot),
        ("description", c_void_p),
        ("message", ctypes.c_char * 512),
    )


class TypeName(ctypes.Structure):
    """As the compilers describe a type to their sanitizers. `info` has an integer's width."""

    _fields_ = (("kind", ctypes.c_uint16), ("info", ctypes.c_uint16), ("name", ctypes.c_char))


class IndexCheck(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("line", ctypes.c_uint32),
        ("column", ctypes.c_uint32),
        ("array", ctypes.POINTER(TypeName)),
        ("index", ctypes.POINTER(TypeName)),
    )
