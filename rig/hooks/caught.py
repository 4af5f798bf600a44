"""Notices an exception that came from the training loop, and that the script then caught."""

import sys
import traceback
from concurrent.futures import Future
from types import FrameType
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from rig.errors import is_error
from rig.hooks import errors, frames, loops
from rig.hooks.recorder import Recorder, around, is_off
from rig.patching import Function, Patches
from rig.store.events import Caught, Raised


class CaughtHooks:
    """Python has no cheap hook for a caught exception, so only these are seen: one from a module's forward pass or
    from backward, one that is logged with its traceback, and one that an executor puts into a future."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._last_update: list[loops.Place] = []  # its stack
        self._new_optimizer = False  # one was built since, for a loop that has yet to make an update
        self._fatal: Raised | None = None  # it ended a loop, and no update has followed
        self._recovered: Raised | None = None  # the first after which training went on

    def install(self, patches: Patches) -> None:
        patches.callback(register_module_forward_hook(self._after_forward, always_call=True).remove)
        patches.callback(register_optimizer_step_post_hook(self._after_step).remove)
        around(patches, Optimizer, "__init__", self._built)
        around(patches, traceback.TracebackException, "__init__", self._handled)
        around(patches, Future, "set_exception", self._handled)

    def raised(self, error: BaseException) -> None:
        """It is about to leave a forward or backward pass. torch uses its private exceptions only for control flow."""
        if is_error(error) and not type(error).__name__.startswith("_"):
            self._note(error, _stack())

    def journal(self) -> None:
        if (error := self._recovered) is not None:
            reason = f"the script caught {error.type}{f' from {error.where}' if error.where else ''}, and went on"
            self._recorder.unchecked("run", "the work that exceptions cut short", reason)
        if self._fatal is not None:
            self._recorder.tell(Caught(error=self._fatal))
        self._fatal = self._recovered = None

    def _built(self, original: Function, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._new_optimizer = True

    def _after_step(self, *_: object) -> None:
        if not is_off():
            self._last_update, self._new_optimizer = _stack(), False
            self._recovered, self._fatal = self._recovered or self._fatal, None

    def _after_forward(self, module: nn.Module, inputs: object, output: object) -> None:
        if output is None and not is_off() and (error := sys.exception()) is not None:
            calls = [frame for frame in frames.stack() if frame.f_code.co_qualname == "Module._call_impl"]
            # An outer module may yet catch it.
            if len(calls) == 1 and error.__traceback__ is not None and error.__traceback__.tb_frame is calls[0]:
                self.raised(error)

    def _handled(self, original: Function, *args: Any, **kwargs: Any) -> None:
        error = sys.exception()
        if isinstance(error, Exception) and any(each is error for each in args) and error.__traceback__ is not None:
            self._note(error, [(entry.tb_frame.f_code, entry.tb_lasti) for entry in errors.trace_of(error)])
        original(*args, **kwargs)

    def _note(self, error: BaseException, stack: list[loops.Place]) -> None:
        with self._recorder.observing("a caught exception", "run"):
            left = loops.is_left(loops.around(self._last_update), stack)
            raised = errors.outline(error)
            raised.where = raised.where or frames.caller()
            if left or (left is None and self._new_optimizer and self._last_update):
                self._fatal = raised
            elif left is not None:
                self._recovered = self._recovered or raised


def _stack() -> list[loops.Place]:
    places = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        places.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return places
