"""Keeps a rank's events until their values have come from the device, and writes them in the order of their steps.

A journal's steps never go back. So while the values of one step are on their way, all that the next one has to tell is
held too. The journal of a rank that hangs or is killed thus ends in the step that its device has reached.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from rig.hooks import capture
from rig.hooks.device_meter import DeviceMeter
from rig.hooks.host_copies import TransferFailed
from rig.store.events import Event, Phase

_MOST_UNSENT = 256
# The judge aligns the hosts' clocks on a step's first phase, which must follow the device's end of the step before.
_RECEIVING = "receiving the last step's values"


class _Entry(NamedTuple):
    event: Event | None
    step: int
    time: float | None  # None: when it is written
    transfers: int = 0  # the number of those that it needs


class Failures(NamedTuple):
    guard: Callable[[], AbstractContextManager[None]]  # around each call to torch
    handle: Callable[[Exception], bool]  # whether the exception has been dealt with
    of_device: Callable[[], bool]


class EventQueue:
    def __init__(self, write: Callable[[Event], None], meter: DeviceMeter, failures: Failures) -> None:
        self._write, self._meter, self._transfers, self._failures = write, meter, meter.transfers, failures
        self._unsent: list[_Entry] = []
        self._sent: deque[_Entry] = deque()
        self._held: deque[_Entry] = deque()  # told, and behind only the sent events of earlier steps
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._busy = False  # a signal handler or a failure may call in while events are being written
        self._marked = -1  # the latest step that began with `_RECEIVING`
        self._failed_in: int | None = None  # the first step that lost values to a failure of the device

    def add(self, event: Event | None, step: int) -> None:
        if self._is_forked():
            return
        with self._lock:
            self._unsent.append(_Entry(event, step, time.time()))
            if not self._transfers.has_unsent or len(self._unsent) > _MOST_UNSENT:
                self.send()

    def tell(self, event: Event, step: int) -> None:
        """It holds nothing from the meter, and goes ahead of its step's other events."""
        if self._is_forked():
            event.step, event.time = step, time.time()
            self._write(event)
            return
        with self._lock:
            self._deliver()
            if isinstance(event, Phase) and self._is_behind(step) and self._marked != step:
                self._marked = step
                self._held.append(_Entry(Phase(name=_RECEIVING), step, None))
            self._held.append(_Entry(event, step, time.time()))
            self._deliver()

    def send(self, wait_before: float = 0) -> None:
        """Start the transfer for all events so far, and wait for those of the steps before `wait_before`."""
        if self._is_forked():
            return
        with self._lock:
            if not self._meter.has_unlaunched and not capture.is_under_way():
                self._start()
                self._deliver()
                needed = max((each.transfers for each in self._sent if each.step < wait_before), default=0)
                needed = self._transfers.latest() if wait_before == math.inf else needed
                if not self._transfers.has_ended(needed):
                    with self._failures.guard():
                        self._transfers.wait(needed)
            self._deliver()

    def poll(self) -> None:
        """Write the events whose values have arrived."""
        if self._sent and not self._is_forked():
            with self._lock:
                self._deliver()

    def poll_from_outside(self) -> None:
        """For a thread that must neither block nor call CUDA, while the training's own may hang."""
        if self._sent and not self._is_forked():
            with _if_free(self._lock) as has_queue, _if_free(self._transfers.lock) as has_transfers:
                if has_queue and has_transfers:
                    with self._meter.without_device():
                        self._deliver()

    def _start(self) -> None:
        if self._transfers.has_unsent:
            with self._failures.guard():
                self._transfers.send()
        unsent, self._unsent, number = self._unsent, [], self._transfers.latest()
        self._sent.extend(_Entry(each.event, each.step, each.time, number) for each in unsent)

    def _deliver(self) -> None:
        if self._busy:
            return
        self._busy = True
        try:
            while self._held or self._sent:
                if self._held and not self._is_behind(self._held[0].step):
                    entry = self._held.popleft()
                    self._put(entry.event, entry)
                elif self._transfers.has_ended(self._sent[0].transfers):
                    self._resolve(self._sent.popleft())
                else:
                    return
        finally:
            self._busy = False

    def _resolve(self, entry: _Entry) -> None:
        """If a transfer has failed, the events that need nothing from it remain."""
        try:
            event = self._meter.resolve(entry.event)
        except Exception as error:
            if isinstance(error, TransferFailed) and self._failures.of_device():
                self._failed_in = entry.step if self._failed_in is None else self._failed_in
            elif not self._failures.handle(error):
                raise
        else:
            self._put(event, entry)

    def _put(self, event: Event | None, entry: _Entry) -> None:
        """The device never got beyond the step in which it failed, and that step must not count as complete."""
        if event is not None:
            event.step = entry.step if self._failed_in is None else min(entry.step, self._failed_in)
            event.time = time.time() if entry.time is None else entry.time
            self._write(event)

    def _is_behind(self, step: int) -> bool:
        return bool(self._sent) and self._sent[0].step < step

    def _is_forked(self) -> bool:
        """A forked child has no pinned memory, and another thread may have held the lock."""
        return os.getpid() != self._pid


@contextmanager
def _if_free(lock: "threading.RLock") -> Iterator[bool]:
    acquired = lock.acquire(blocking=False)
    try:
        yield acquired
    finally:
        if acquired:
            lock.release()
