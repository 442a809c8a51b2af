"""Where a kernel's variables lie, from the symbol table of a 64-bit ELF file."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SHT_SYMTAB, _SHT_NOBITS, _SHF_MERGE, _STT_OBJECT, _STT_TLS = 2, 8, 16, 1, 6
# memory.cpp's VARIABLE_GAP.
_GAP = 262144
_APART = ".apart"


class Variable(NamedTuple):
    name: str
    offset: int
    size: int
    in_lds: bool
    section: str
    starts_as_zeros: bool

    @property
    def is_set_apart(self) -> bool:
        return self.section.startswith(_APART)


def variables_of(file: Path) -> Iterator[Variable]:
    image = file.read_bytes()
    start, count, names = struct.unpack_from("=40xQ12xHH", image)
    sections = list(struct.iter_unpack("=IIQ8xQQI20x", image[start : start + 64 * count]))

    def text(table: int, at: int) -> str:
        at += sections[table][3]
        return image[at : image.index(0, at)].decode(errors="replace")

    for _, kind, _, first, length, strings in sections:
        table = image[first : first + length] if kind == _SHT_SYMTAB else b""
        for name, info, home, offset, size in struct.iter_unpack("=IBxHQQ", table):
            if info & 15 in (_STT_OBJECT, _STT_TLS) and size and 0 < home < count:
                title, contents, flags = sections[home][:3]
                # Short constants share a section, and are left to the compiler's bounds checks.
                if not flags & _SHF_MERGE:
                    where = info & 15 == _STT_TLS, text(names, title), contents == _SHT_NOBITS
                    yield Variable(text(strings, name), offset, size, *where)


def linker_script(code: Path) -> str:
    """Puts a gap on each side of each `__device__` or `__constant__` variable, which has a section
    of its own, so that no pointer runs on from one into the next."""
    own = [v for v in variables_of(code) if not v.in_lds and not v.name.startswith(".L")]
    script = ""
    for output, is_blank in ((".data", False), (".bss", True)):
        sections = dict.fromkeys(v.section for v in own if v.starts_as_zeros == is_blank)
        if listed := "".join(f'*{code.name}("{name}") . += {_GAP}; ' for name in sections):
            placed = f"{_APART}{output} : {{ . += {_GAP}; {listed}}}"
            script += f"SECTIONS {{ {placed} }} INSERT AFTER {output};\n"
    return script
