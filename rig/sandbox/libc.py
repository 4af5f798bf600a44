"""Calls the C library, for the system calls that Python's `os` lacks."""

import ctypes
import os
from pathlib import Path


def call(function: str, *arguments: int | str | bytes | Path | None, doing: str) -> int:
    """Raise OSError on failure. `doing` names the action in its message."""
    converted = [
        ctypes.c_long(each) if isinstance(each, int) else None if each is None else os.fsencode(each)
        for each in arguments
    ]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*converted)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{doing}: {os.strerror(number)}")
    return result
