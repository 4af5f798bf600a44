"""All that is put into torch for a watched script: virtual GPUs if it asks for them, and the hooks."""

import mmap
import os
import traceback
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rig import virtual
from rig.hooks import frames, process_groups
from rig.hooks.meter import DeviceMeter, Meter
from rig.hooks.observer import Observer
from rig.hooks.recorder import is_off, paused
from rig.patching import Patches
from rig.rank.script import exits
from rig.rank.script.order import Order
from rig.store.events import Approximated, Collective, Event, Unwatched


class Hooking:
    def __init__(self, order: Order, write: Callable[[Event], None], on_group: Callable[[int, int], None]) -> None:
        meter = DeviceMeter() if order.on_gpus else Meter()
        self._observer = observer = Observer(write, meter, in_script=True, every=order.every, sketches=order.sketches)
        self._pause = ExitStack()
        self._pid, self._stepped_in_fork = os.getpid(), mmap.mmap(-1, 1)  # forked children share this byte

        def note(what: str, reason: str) -> None:
            observer.recorder.tell(Approximated(what=what, reason=reason))

        with Patches() as stack:
            if order.virtual_gpus:
                stack.enter_context(virtual.virtual_gpus(order.virtual_gpus, on_note=note))
            stack.enter_context(observer.installed())
            process_groups.install(stack, observer.recorder, on_group)
            exits.follow_threads(stack, self._thread_crashed)
            stack.callback(register_optimizer_step_pre_hook(self._before_step).remove)
            if order.listener is not None:
                process_groups.serve_store_on(stack, order.listener)
            self._stack = stack.pop_all()

    def discover(self) -> None:
        self._observer.models.discover()

    def collective(self) -> Collective | None:
        return process_groups.latest_collective()

    def pause(self) -> None:
        self._pause.enter_context(paused())

    def restart(self) -> None:
        """For a new journal."""
        self._pause.close()
        self._pid, self._stepped_in_fork = os.getpid(), mmap.mmap(-1, 1)
        self._observer.restart()

    def journal_end(self, status: int, error: BaseException | None) -> None:
        if self._stepped_in_fork[0]:
            what = "A forked process that makes no process group stepped an optimizer. Its updates were not checked."
            self._observer.recorder.tell(Unwatched(what=what))
        if error is not None:
            self._observer.journal_crash(error)
        elif status:
            self._observer.recorder.flush()
        else:
            self._observer.journal_final()
            self._observer.journal_finish()

    def _before_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and os.getpid() != self._pid:
            self._stepped_in_fork[0] = 1

    def _thread_crashed(self, error: BaseException) -> None:
        """A thread that runs none of the user's code and none of torch's, such as a logger's, does not train."""
        if is_off():
            return
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
        if {"user", "torch"} & set(map(frames.owner, files)):
            self._observer.journal_crash(error)
        else:
            self._observer.recorder.unchecked("run", "a library's thread", f"it ended with {type(error).__name__}")

    def close(self) -> None:
        self._pause.close()
        self._stack.close()
