"""The ranks of one test, seen from pytest's process."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from rig.launch import environment
from rig.launch.fork import client
from rig.launch.fork.jobs import Job
from rig.store.folder import STACK_SIGNAL
from rig.store.records import Cause, Ending
from rig.testing.messages import Message, Order, RankFiles, Reported, Seated, Warned

_POLL_SECONDS = 0.003
_GRACE_SECONDS = 2.0  # after a failure, for the other ranks to get out of the test's body
_TEARDOWN_SECONDS = 10.0  # after a failure, for ranks to undo their fixtures
_STACK_SECONDS = 2.0


@dataclass
class Rank:
    number: int
    process: client.Child
    files: RankFiles
    device: str | None = None
    reports: list[Reported] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    ending: Ending | None = None
    _read: int = 0

    def has_reported(self, when: str) -> bool:
        return any(each.when == when and not each.subtest for each in self.reports)

    @property
    def died(self) -> bool:
        if self.ending is None or self.ending.cause != "itself":
            return False
        return self.ending.status != 0 or not self.has_reported("teardown")

    @property
    def in_trouble(self) -> bool:
        return self.died or any(each.raised for each in self.reports)

    @property
    def cut_short(self) -> bool:
        """Whether its trouble came before its teardown, so that other ranks cannot be expected to finish."""
        raised = any(each.raised and each.when != "teardown" for each in self.reports)
        return raised or (self.died and not self.past_the_body)

    @property
    def set_up(self) -> bool:
        return bool(self.reports) and not self.reports[0].error

    @property
    def past_the_body(self) -> bool:
        return self.has_reported("call") or any(not each.subtest and each.error for each in self.reports)

    def take_messages(self) -> None:
        if _size(self.files.messages) > self._read:
            with self.files.messages.open("rb") as file:
                file.seek(self._read)
                lines = [line for line in file if line.endswith(b"\n")]
            self._read += sum(map(len, lines))
            for line in lines:
                match message := msgspec.convert(json.loads(line), Message):
                    case Seated():
                        self.device = message.device
                    case Reported():
                        self.reports.append(message)
                    case Warned():
                        self.warnings.append(message)


class Ranks:
    def __init__(self, order: Order) -> None:
        self.order, self._began = order, time.monotonic()
        self.all: list[Rank] = []
        self.timed_out_after: float | None = None

    def start(self, server: client.ForkServer, *, captured: bool) -> None:
        order, size = self.order, self.order.options.world_size
        for number in range(size):
            files = order.files(number)
            files.path.mkdir(parents=True)
            variables = environment.of_local_rank(order.run_id, number, size)
            own = replace(order, rank=number)
            job = Job.of("rig.testing.rank:run", own, log=None, argv=sys.argv, environment=variables)
            with ExitStack() as stack:
                if captured:
                    paths = ((Path(os.devnull), "rb"), (files.log, "ab"), (files.errors, "ab"))
                    none, out, err = (stack.enter_context(path.open(mode)).fileno() for path, mode in paths)
                    job = replace(job, streams=(none, out, err))
                self.all.append(Rank(number, server.start(job), files))

    def follow(self, timeout: float, enough: Callable[[Rank], bool]) -> None:
        """Return when all ranks are well and have done `enough`, or else when all have ended or been stopped."""
        trouble_at = None
        while running := self._running():
            now = time.monotonic()
            over = all(rank.past_the_body for rank in running)
            if trouble_at is None and any(rank.in_trouble if over else rank.cut_short for rank in self.all):
                trouble_at = now
            if trouble_at is None and all(map(enough, self.all)):
                return
            if trouble_at is not None:
                if now > trouble_at + (_TEARDOWN_SECONDS if over else _GRACE_SECONDS):
                    self.stop("peer")
            elif now > self._began + timeout:
                self.timed_out_after = timeout
                self.stop("stall")
            time.sleep(_POLL_SECONDS)

    def stop(self, cause: Cause) -> None:
        """Have the ranks that still run write their stacks, then end them."""
        running = self._running()
        try:
            # Until a rank has made the file, it has no handler and the signal would end it.
            asked = [rank for rank in running if rank.files.stack.exists() and cause != "interrupt"]
            for rank in asked:
                rank.process.send_signal(STACK_SIGNAL)
            deadline = time.monotonic() + _STACK_SECONDS
            while asked and time.monotonic() < deadline:
                asked = [rank for rank in asked if not _size(rank.files.stack) and rank.process.poll() is None]
                time.sleep(10 * _POLL_SECONDS)
            running = self._running()
        finally:
            # All are frozen before any is killed, so that none lives to blame a lost connection.
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for rank in running:
                    rank.process.send_signal(number)
            for rank in running:
                self._end(rank, cause, rank.process.wait())

    def _running(self) -> list[Rank]:
        for rank in self.all:
            if rank.ending is None and (status := rank.process.poll()) is not None:
                self._end(rank, "itself", status)
            rank.take_messages()
        return [rank for rank in self.all if rank.ending is None]

    def _end(self, rank: Rank, cause: Cause, status: int) -> None:
        rank.take_messages()
        rank.ending = Ending(run_id=self.order.run_id, cause=cause, status=status, time=time.time())


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
