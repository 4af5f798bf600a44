"""Finds the user's code on a stack."""

import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Literal

import torch

Owner = Literal["user", "library", "torch", "rig", "python"]

_RIG = Path(__file__).parent.parent
_TORCH = Path(torch.__file__).parent
_PYTHON = Path(sysconfig.get_path("stdlib"))
# multiprocessing starts a process with `python -c`. Its one line is then "<string>", as a user's `python -c` script is.
_STARTERS = ("from multiprocessing.spawn import spawn_main;", "from multiprocessing.forkserver import main;")
_OF_PYTHON = ("<frozen", "<string>") if any(each.startswith(_STARTERS) for each in sys.orig_argv) else ("<frozen",)


@cache
def owner(filename: str) -> Owner:
    path = Path(filename)
    if path.is_relative_to(_RIG):
        return "user" if path.is_relative_to(_RIG / "workloads") else "rig"
    if path.is_relative_to(_TORCH):
        return "torch"
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return "library"
    return "python" if path.is_relative_to(_PYTHON) or filename.startswith(_OF_PYTHON) else "user"


def stack() -> Iterator[FrameType]:
    """The caller's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_inside_module(beyond: int = 0) -> bool:
    """Whether more than `beyond` modules are being called."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and beyond >= 0:
        beyond, frame = beyond - (frame.f_code.co_name == "_call_impl"), frame.f_back
    return beyond < 0


def innermost_own(frames: Sequence[FrameType]) -> int | None:
    """The index of the first frame in the user's code, or else in a library other than torch."""
    owners = [owner(frame.f_code.co_filename) for frame in frames]
    return next((owners.index(wanted) for wanted in ("user", "library") if wanted in owners), None)


def location(frame: FrameType, line: int | None = None) -> str:
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{line or frame.f_lineno}"


def caller() -> str | None:
    """`file:line` of the user's code that led here."""
    frame: FrameType | None = sys._getframe(1)
    library = None
    while frame is not None:
        if (owned := owner(frame.f_code.co_filename)) == "user":
            return location(frame)
        if owned == "library" and library is None:
            library = frame
        frame = frame.f_back
    return None if library is None else location(library)
