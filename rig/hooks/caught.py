"""Notices an exception that ended the training loop, and that the script then caught."""

import dis
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import lru_cache
from itertools import islice
from types import CodeType, TracebackType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from rig.errors import is_error
from rig.hooks import errors, frames
from rig.hooks.recorder import Recorder, around, is_off
from rig.journal.events import Caught, Raised

_Place = tuple[CodeType, int]  # with the offset of an instruction


class CaughtHooks:
    """Python has no cheap hook for a caught exception, so only these are seen: one from a module's forward pass or
    from backward, and any whose traceback is printed or logged. A later update shows that the loop went on."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._last_backward: list[_Place] = []  # its stack, innermost first
        self._caught: Raised | None = None

    def install(self, stack: ExitStack) -> None:
        stack.callback(register_module_forward_hook(self._after_forward, always_call=True).remove)
        stack.callback(register_optimizer_step_post_hook(self._after_step).remove)
        around(stack, traceback.TracebackException, "__init__")(self._formatted)

    def after_backward(self) -> None:
        self._last_backward = _stack()

    def raised(self, error: BaseException) -> None:
        """It is about to leave a forward or backward pass."""
        if self._in_loop(_stack()):
            self._note(error)

    def journal(self) -> None:
        caught, self._caught = self._caught, None
        if caught is not None:
            self._recorder.tell(Caught(error=caught))

    def _after_step(self, *_: object) -> None:
        if not is_off():
            self._caught = None

    def _after_forward(self, module: nn.Module, inputs: object, output: object) -> None:
        if output is None and not is_off() and torch.is_grad_enabled() and (error := sys.exception()) is not None:
            calls = [frame for frame in frames.stack() if frame.f_code.co_qualname == "Module._call_impl"]
            # An outer module may yet catch it.
            if len(calls) == 1 and error.__traceback__ is not None and error.__traceback__.tb_frame is calls[0]:
                self.raised(error)

    def _formatted(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        error = args[2] if len(args) > 2 else None
        if isinstance(error, Exception) and error.__traceback__ is not None:
            passed: list[_Place] = []
            entry: TracebackType | None = error.__traceback__
            while entry is not None:
                passed.append((entry.tb_frame.f_code, entry.tb_lasti))
                entry = entry.tb_next
            if self._in_loop(passed) and not self._in_loop(_stack()):
                self._note(error)
        original(*args, **kwargs)

    def _note(self, error: BaseException) -> None:
        if is_error(error):
            self._caught = errors.outline(error)
            self._caught.where = self._caught.where or frames.caller()

    def _in_loop(self, places: Iterable[_Place]) -> bool:
        """The training loop is any of the user's around the last backward pass, or that of a library which made it."""
        loops, owners = [], set()
        for code, at in self._last_backward:
            owners.add(owner := frames.owner(code.co_filename))
            if owner == "user" or (owner == "library" and "user" not in owners):
                loops += [(code, span) for span in _loops(code) if at in span]
        return any(code is other and at in span for code, at in places for other, span in loops)


def _stack() -> list[_Place]:
    return [(frame.f_code, frame.f_lasti) for frame in islice(frames.stack(), 1, None)]


@lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[range]:
    """The offsets inside each loop. An exception handler can end in a jump back too, but to a later line."""
    instructions = list(dis.get_instructions(code))
    lines = {each.offset: (each.positions and each.positions.lineno) or 0 for each in instructions}
    jumps = (each for each in instructions if "JUMP_BACKWARD" in each.opname and "NO_INTERRUPT" not in each.opname)
    loops = (each for each in jumps if lines[each.argval] <= (lines[each.offset] or sys.maxsize))
    return [range(each.argval, each.offset + 1) for each in loops]
