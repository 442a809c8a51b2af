"""Puts what a run has found into words: the source line, the block and thread, and the element."""

import ctypes
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from hwbench_rocm.simulator.compilers import INCLUDE
from hwbench_rocm.simulator.records import (
    HostLaunch,
    IndexCheck,
    Kind,
    Outcome,
    Site,
    Space,
    Spot,
    TypeName,
)
from hwbench_rocm.simulator.runs import Runs

_VERBS = ("loads", "stores", "updates", "loads")
_SYMBOL = re.compile(r"\d+: (\w+) +(\w+) (TLS|OBJECT) +\w+ +\w+ +\d+ (.+)")


class Fault:
    def __init__(self, runs: Runs, run: HostLaunch) -> None:
        self._runs, self._run = runs, run

    def __str__(self) -> str:
        run = self._run
        if not run.undefined_reads or not (run.poisoned_reads or run.outcome == Outcome.OUTSIDE):
            return self._what()
        read = (
            f"{self._who(run.undefined_site)} loads {self._element(run.undefined_spot)} at "
            f"{self._line(run.undefined_site)}, which no thread has written"
        )
        if not run.poisoned_reads:
            return f"{self._what()}. Before that, {read}"
        if run.outcome == Outcome.OTHER_RESULT:
            effect = f"It reaches {self._element(run.spot)}"
            effect += f", stored at {self._line(run.site)}" if run.site.code else ""
        elif run.outcome in (Outcome.OTHER_ADDRESS, Outcome.OUTSIDE, Outcome.BAD_INDEX):
            effect = f"It reaches an address at {self._line(run.site)}"
        else:
            effect = f"With some values there, the kernel {self._what()}"
        return f"uses uninitialised LDS: {read}. {effect}"

    def _what(self) -> str:
        run = self._run
        where = f"at {self._line(run.site)}, in {self._who(run.site)}"
        match run.outcome:
            case Outcome.RACE:
                return self._race()
            case Outcome.OUTSIDE:
                return f"{_VERBS[run.site.kind]} out of bounds {where}: {self._outside(run.spot)}"
            case Outcome.BAD_INDEX:
                return f"indexes out of bounds {where}: {self._index()}"
            case Outcome.DEADLOCK:
                return f"waits for ever {where}: no thread that could end the wait is running"
        return f"{run.message.decode()}, in block {_coordinates(run.site.block, run.grid)}"

    def _race(self) -> str:
        run, later, earlier = self._run, self._run.site, self._run.earlier
        verb = _VERBS[earlier.kind]
        other = "stores another value" if later.kind == earlier.kind == Kind.STORE else f"{verb} it"
        if run.lacks_acquire:
            cure = "the load may get an old value: put __threadfence() after the flag's atomic too"
        elif later.block != earlier.block:
            cure = "nothing orders the two: use atomics, or __threadfence() before a flag's atomic"
        elif later.thread // run.lanes == earlier.thread // run.lanes:
            cure = "there is no __builtin_amdgcn_wave_barrier() or __syncthreads() between them"
        else:
            cure = "there is no __syncthreads() between them"
        return (
            f"has a race: {self._who(later)} {_VERBS[later.kind]} {self._element(run.spot)} at "
            f"{self._line(later)}, {self._who(earlier)} {other} at {self._line(earlier)}, "
            f"and {cure}"
        )

    def _who(self, site: Site) -> str:
        thread = _coordinates(site.thread, self._run.block)
        return f"thread {thread} of block {_coordinates(site.block, self._run.grid)}"

    def _element(self, spot: Spot) -> str:
        if spot.space >= 0:
            passed = self._runs.tensors[spot.space]
            offset = spot.offset // passed.tensor.element_size()
            return f"element {offset} of {passed.name}"
        start, name = 0, "the dynamic LDS"
        if spot.space != Space.DYNAMIC_LDS:
            start, name = self._variable(spot)
        return f"{spot.bytes}-byte element {(spot.offset - start) // spot.bytes} of {name}"

    def _variable(self, spot: Spot) -> tuple[int, str]:
        in_lds = spot.space == Space.STATIC_LDS
        table = _printed("readelf", "--syms", "--wide", "--demangle", self._runs.kernel.path)
        for value, size, kind, name in _SYMBOL.findall(table):
            start = int(value, 16)
            if (kind == "TLS") == in_lds and start <= spot.offset < start + int(size, 0):
                return start, name.rpartition("::")[2] + " in LDS" * in_lds
        return 0, "the LDS" if in_lds else "its variables"

    def _outside(self, spot: Spot) -> str:
        match spot.space:
            case Space.NOWHERE:
                return "the address is in none of its tensors, or has left its array"
            case Space.STATIC_LDS | Space.VARIABLES:
                return self._beside_a_variable(spot)
            case Space.LOCALS:
                return self._local(spot)
            case Space.DYNAMIC_LDS:
                given = self._run.dynamic_bytes
                return f"{self._element(spot)}, which was launched with {given} bytes"
        passed = self._runs.tensors[spot.space]
        size, length = passed.tensor.element_size(), passed.end - passed.start
        first = spot.offset if spot.offset < 0 else max(spot.offset, length)
        inside = f"whose offsets run from 0 to {length // size - 1}" if length else "which is empty"
        return f"offset {first // size} from {passed.name}, {inside}"

    def _beside_a_variable(self, spot: Spot) -> str:
        in_lds = spot.space == Space.STATIC_LDS
        places = [(v.offset, v.size) for v in self._runs.kernel.variables if v.in_lds == in_lds]
        start, size = min(places, key=lambda place: _distance(spot, *place))
        _, name = self._variable(Spot(spot.space, start, 1))
        if name == "anchor in LDS":
            return "the address is outside its LDS"
        element = f"{spot.bytes}-byte element {(spot.offset - start) // spot.bytes}"
        return f"{element} of {name}, which has {size} bytes"

    def _local(self, spot: Spot) -> str:
        if not self._run.description:
            return "the address is outside the local array that its pointer came from"
        # Their count, then each one's offset, size, the length of its name, and its name and line.
        listed = ctypes.string_at(self._run.description).decode(errors="replace").partition(" ")[2]
        arrays = [
            (int(start), int(size), name)
            for start, size, name in re.findall(r"(\d+) (\d+) \d+ (\w*)\S*", listed)
        ]
        start, size, name = min(arrays, key=lambda array: _distance(spot, *array[:2]))
        element = f"{spot.bytes}-byte element {(spot.offset - start) // spot.bytes}"
        return f"{element} of the local {name or 'array'}, which has {size} bytes"

    def _index(self) -> str:
        check = IndexCheck.from_address(self._run.description)
        info, index = check.index.contents.info, self._run.spot.offset
        bits = 1 << (info >> 1)
        index %= 1 << bits
        if info & 1 and index >> (bits - 1):
            index -= 1 << bits
        array = ctypes.string_at(ctypes.addressof(check.array.contents) + TypeName.name.offset)
        return f"element {index} of an array of type {array.decode(errors='replace')}"

    def _line(self, site: Site) -> str:
        """The innermost line that is not the simulator's, and the kernel's own if it differs."""
        library = self._runs.kernel.path
        frames = re.findall(
            r"(.+):([1-9]\d*)", _printed("addr2line", "-ie", library, hex(site.code))
        )
        lines = [
            f"{Path(file).name}:{line}"
            for file, line in frames
            if not Path(file).resolve().is_relative_to(INCLUDE.resolve())
        ]
        if not lines:
            return "an unknown line"
        return lines[0] if lines[0] == lines[-1] else f"{lines[0]} (from {lines[-1]})"


def _distance(spot: Spot, start: int, size: int) -> int:
    return int(max(start - spot.offset, spot.offset - start - size))


def _coordinates(flat: int, sides: Sequence[int]) -> tuple[int, int, int]:
    return flat % sides[0], flat // sides[0] % sides[1], flat // (sides[0] * sides[1])


def _printed(*command: str | Path) -> str:
    """By one of binutils, which the compiler's linker comes with."""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    except OSError:
        return ""
