"""Tells a string that a call spells out from an equal one that it has from a variable."""

import dis
from functools import lru_cache
from types import CodeType

# These only put a name, an attribute or a constant among a call's arguments.
_PLAIN = ("LOAD_", "KW_NAMES", "PRECALL", "EXTENDED_ARG")
_BRANCHES = ("POP_JUMP", "JUMP", "NOT_TAKEN")


@lru_cache(maxsize=1024)
def is_an_argument(literal: str, code: CodeType, offset: int) -> bool:
    """Of the call at that offset in the bytecode. False also if it is an arm of a conditional, or
    if an argument after it has to be worked out."""
    *steps, call = (step for step in dis.get_instructions(code) if step.offset <= offset)
    following = call
    while steps and not following.is_jump_target and steps[-1].opname.startswith(_PLAIN):
        following = step = steps.pop()
        if step.opname == "LOAD_CONST" and step.argval == literal:
            is_an_arm = step.is_jump_target or steps[-1].opname.startswith(_BRANCHES)
            return not is_an_arm and _start(step) > _start(call)
    return False


def _start(step: dis.Instruction) -> tuple[int, int]:
    place = step.positions or dis.Positions()
    return place.lineno or 0, place.col_offset or 0
