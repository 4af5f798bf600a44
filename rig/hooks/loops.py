"""Tells from bytecode whether an exception leaves a loop."""

import dis
import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

from rig.hooks import frames

Place = tuple[CodeType, int]  # with the offset of an instruction


class Loop(NamedTuple):
    code: CodeType
    offsets: range


def around(stack: Sequence[Place]) -> list[Loop]:
    """The user's loops around a call, and those of a library that made it. Innermost first, as `stack` is."""
    loops, owners = [], set()
    for code, at in stack:
        owners.add(owner := frames.owner(code.co_filename))
        if owner == "user" or (owner == "library" and "user" not in owners):
            loops += [Loop(code, offsets) for offsets in _loops(code) if at in offsets]
    return loops


def is_left(loops: Sequence[Loop], stack: Sequence[Place]) -> bool | None:
    """Whether an exception at `stack` leaves the innermost of `loops` that it is in. `None`: it is in none."""
    caught = False
    for code, at in stack:
        loop = next((each for each in loops if each.code is code and at in each.offsets), None)
        if loop is not None:
            clause = _except_clause(code, at)
            if clause is None or clause == _except_clause(code, loop.offsets[0]):
                return not caught
            return not caught and not _returns_to_loop(loop, clause)
        caught |= frames.owner(code.co_filename) == "user" and _except_clause(code, at) is not None
    return None


@lru_cache(maxsize=256)
def _returns_to_loop(loop: Loop, clause: int) -> bool:
    """Whether an `except` clause can lead back into the loop, which one that ends in `break` or `return` cannot."""
    instructions = list(dis.get_instructions(loop.code))
    following = {each.offset: (each, after.offset) for each, after in pairwise(instructions)}
    reached = [clause]
    for offset in reached:
        if offset not in following or following[offset][0].opname.startswith(("RETURN_", "RERAISE", "RAISE_")):
            continue
        each, after = following[offset]
        jumps = each.opcode in dis.hasjrel
        if jumps and each.argval <= offset and each.argval in loop.offsets:
            return True
        onward = [each.argval] if jumps and each.argval > offset else []
        onward += [] if each.opname.startswith("JUMP_") and "_IF_" not in each.opname else [after]
        reached += [each for each in onward if each not in reached]
    return False


@lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[range]:
    """The offsets inside each loop. Python 3.12 puts handlers last, and they end in a jump back to a later line."""
    instructions = list(dis.get_instructions(code))
    lines = {each.offset: (each.positions and each.positions.lineno) or 0 for each in instructions}
    handlers = (each.offset for each in instructions if each.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12))
    first_handler = min(handlers, default=sys.maxsize)
    ends: dict[int, int] = {}
    for each in instructions:
        jumps_back = "JUMP_BACKWARD" in each.opname and "NO_INTERRUPT" not in each.opname
        if jumps_back and (each.offset < first_handler or lines[each.argval] <= (lines[each.offset] or sys.maxsize)):
            ends[each.argval] = each.offset
    return sorted((range(start, end + 1) for start, end in ends.items()), key=len)


@lru_cache(maxsize=256)
def _except_clause(code: CodeType, at: int) -> int | None:
    """The offset of the nearest `except` that covers an instruction. It skips handlers of `with` and `finally`."""
    instructions = list(dis.get_instructions(code))
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    seen = set()
    while (entry := next((each for each in entries if each.start <= at < each.end), None)) and entry not in seen:
        seen.add(entry)
        at = int(entry.target)
        handler = [each.opname for each in instructions if each.offset >= at]
        tests = next((name for name in handler[1:] if not name.startswith(("LOAD_", "BUILD_TUPLE"))), None)
        if handler[0] == "PUSH_EXC_INFO" and (tests == "CHECK_EXC_MATCH" or handler[1] == "POP_TOP"):
            return at
    return None
