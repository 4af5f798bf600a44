"""The set-up of one rank, for a Workload, a script or a test: virtual GPUs, the hooks, and the journal's end."""

import faulthandler
import mmap
import os
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self, TextIO

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rig import virtual
from rig.hooks import frames, process_groups
from rig.hooks.clock import Limit
from rig.hooks.device_meter import DeviceMeter
from rig.hooks.meter import Meter
from rig.hooks.observer import Observer
from rig.hooks.recorder import is_off, paused
from rig.patching import Patches
from rig.rank import exits
from rig.rank.spec import RankSpec
from rig.store import events
from rig.store.events import Approximated, Event, Started, Unwatched
from rig.store.folder import STACK_SIGNAL, RankFolder
from rig.store.writer import JournalWriter


class RankSession:
    paused = staticmethod(paused)
    latest_collective = staticmethod(process_groups.latest_collective)

    def __init__(
        self,
        spec: RankSpec,
        write: Callable[[Event], None] | None = None,
        *,
        device: str | None = None,
        own_loop: bool = False,
        on_group: Callable[[int, int], None] = lambda rank, ranks: None,
        limit: Limit | None = None,
    ) -> None:
        """Events go to `write`, or else to the rank's journal. `own_loop`: the rig's loop trains, and counts the steps.

        `on_group` gets the rank and the world size when the user's code makes its default process group.
        """
        if write is None:
            folder = spec.run_folder.rank(spec.attempt, spec.rank)
            write = JournalWriter(folder.journal, spec.run_id, spec.rank, events.ALGORITHM, spec.spool_of(folder)).write
        meter = DeviceMeter(spec.on_gpus) if spec.measures_on_device else Meter()
        self.observer = Observer(
            write, meter, in_script=not own_loop, every=spec.every, light=spec.light, limit=limit, probes=spec.probes
        )
        self._spec, self._device, self._own_loop = spec, device, own_loop
        self._begin()
        with ExitStack() as stack:
            if spec.virtual_gpus:
                stack.enter_context(virtual.virtual_gpus(spec.virtual_gpus, on_note=self._approximated))
            self.hooks = stack.enter_context(Patches())
            """Closing it removes the hooks. The virtual GPUs stay."""
            self.hooks.enter_context(self.observer.installed())
            exits.follow_threads(self.hooks, self._thread_crashed)
            self.hooks.callback(register_optimizer_step_pre_hook(self._before_step).remove)
            if not own_loop:
                process_groups.install(self.hooks, self.observer.recorder, on_group)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self.hooks:
            self.end(0 if error is None else 1, error)

    def end(self, status: int, error: BaseException | None) -> None:
        """Journal how the training ended."""
        observer = self.observer
        self._mark_ended()
        if error is not None:
            observer.journal_crash(error)
        elif status:
            observer.recorder.flush()
        else:
            if not self._own_loop:  # the loop reads the final weights itself, before its last barrier
                observer.journal_final()
            observer.journal_finish()

    def stop(self, final_weights: bool) -> None:
        """End the journal at the limit of `--max-steps`, with the readings that a finished training gets."""
        self._mark_ended()
        if final_weights:
            self.observer.journal_final()
        else:
            reason = "it waited for the other ranks while they made the last steps"
            self.observer.recorder.unchecked("step", "the final weights of a rank that made fewer steps", reason)
        self.observer.journal_finish(stopped=True)

    def restart(self) -> None:
        """Begin a new journal, in a process that has become another rank."""
        self.observer.restart()
        self._begin()

    def close(self) -> None:
        self._stack.close()

    def _begin(self) -> None:
        self._pid, self._stepped_in_fork = os.getpid(), mmap.mmap(-1, 1)  # forked children share this byte
        self._ended, emulated = False, bool(self._spec.virtual_gpus)
        self.observer.recorder.tell(Started(torch=str(torch.__version__), device=self._device, emulated=emulated))

    def _mark_ended(self) -> None:
        self._ended = True
        if self._stepped_in_fork[0]:
            what = "A forked process that makes no process group stepped an optimizer. Its updates were not checked."
            self.observer.recorder.tell(Unwatched(what=what))

    def _approximated(self, what: str, reason: str) -> None:
        if not self._ended:
            self.observer.recorder.tell(Approximated(what=what, reason=reason))

    def _before_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and os.getpid() != self._pid:
            self._stepped_in_fork[0] = 1

    def _thread_crashed(self, error: BaseException) -> None:
        """A thread that runs neither the user's code nor torch's, such as a logger's, does not train."""
        if is_off() or self._ended:
            return
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
        if {"user", "torch"} & set(map(frames.owner, files)):
            self.observer.journal_crash(error)
        else:
            self.observer.recorder.unchecked("run", "a library's thread", f"it ended with {type(error).__name__}")


def prepare_fork(folder: RankFolder) -> TextIO:
    """Set up a rank that was forked from the fork server. Returns the file to which its stacks are written."""
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():  # torch read it before the fork
        torch.set_num_threads(max(1, int(threads)))
    file = folder.stack.open("w")  # faulthandler keeps it open
    faulthandler.enable(file)
    faulthandler.register(STACK_SIGNAL, file)
    return file
