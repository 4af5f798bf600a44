"""Supervises the ranks of one test, from pytest's process."""

import json
import math
import os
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
from rig.launch.processes import Rank
from rig.launch.supervisors.base import Supervisor
from rig.store.records import Cause
from rig.testing.messages import DeviceChosen, Message, RankFiles, Reported, TestSpec, Warned

_BODY_SECONDS = 2.0  # after a failure, for the other ranks to leave the test's body
_TEARDOWN_SECONDS = 10.0  # after a failure, for the ranks to tear down their fixtures


@dataclass(eq=False)
class TestRank(Rank):
    folder: RankFiles
    number: int
    device: str | None = None
    reports: list[Reported] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    _read: int = 0

    def has_reported(self, when: str) -> bool:
        return any(each.when == when and not each.subtest for each in self.reports)

    @property
    def died(self) -> bool:
        if self.ending is None or self.ending.cause != "itself":
            return False
        return self.ending.status != 0 or not self.has_reported("teardown")

    @property
    def failed(self) -> bool:
        return self.died or any(each.raised for each in self.reports)

    @property
    def failed_before_teardown(self) -> bool:
        """The other ranks then cannot be expected to finish."""
        raised = any(each.raised and each.when != "teardown" for each in self.reports)
        return raised or (self.died and not self.past_the_body)

    @property
    def set_up(self) -> bool:
        return bool(self.reports) and not self.reports[0].error

    @property
    def past_the_body(self) -> bool:
        return self.has_reported("call") or any(not each.subtest and each.error for each in self.reports)

    def read_messages(self) -> None:
        if self.folder.messages.exists():
            with self.folder.messages.open("rb") as file:
                file.seek(self._read)
                content = file.read()  # in one piece: the rest of a line may arrive after its start was read
            *lines, rest = content.split(b"\n")
            self._read += len(content) - len(rest)
            for line in lines:
                match message := msgspec.convert(json.loads(line), Message):
                    case DeviceChosen():
                        self.device = message.device
                    case Reported():
                        self.reports.append(message)
                    case Warned():
                        self.warnings.append(message)


class TestSupervisor(Supervisor[TestRank]):
    poll_seconds = 0.003

    def __init__(self, spec: TestSpec) -> None:
        super().__init__(spec.run_id)
        self.spec, self._timeout, self._began = spec, math.inf, time.monotonic()
        self._enough: Callable[[TestRank], bool] = lambda rank: False
        self.timed_out_after: float | None = None

    def start(self, server: client.ForkServer, *, captured: bool) -> None:
        spec, size = self.spec, self.spec.options.world_size
        for number in range(size):
            (files := spec.files(number)).path.mkdir(parents=True)
            variables, own = environment.of_local_rank(spec.run_id, number, size), replace(spec, rank=number)
            job = Job.of("rig.testing.rank:run", own, log=None, argv=sys.argv, environment=variables)
            with ExitStack() as stack:
                if captured:
                    paths = ((Path(os.devnull), "rb"), (files.log, "ab"), (files.errors, "ab"))
                    none, out, err = (stack.enter_context(path.open(mode)).fileno() for path, mode in paths)
                    job = replace(job, streams=(none, out, err))
                self.ranks.append(TestRank(server.start(job), files, number))

    def supervise(self, timeout: float, enough: Callable[[TestRank], bool]) -> None:
        """Return when no rank has failed and all have done `enough`, or else when all have ended.

        `timeout` counts from the start of the ranks.
        """
        self._timeout, self._enough = timeout, enough
        if (cause := self.watch()) != "itself":
            self.stop(cause)

    def poll(self) -> None:
        super().poll()
        for rank in self.ranks:
            rank.read_messages()

    def is_done(self) -> bool:
        return not self.running or (not self.has_failure() and all(map(self._enough, self.ranks)))

    def has_failure(self) -> bool:
        tearing_down = all(rank.past_the_body for rank in self.running)
        self.grace_seconds = _TEARDOWN_SECONDS if tearing_down else _BODY_SECONDS
        return any(rank.failed if tearing_down else rank.failed_before_teardown for rank in self.ranks)

    def check_progress(self) -> Cause | None:
        if time.monotonic() - self._began <= self._timeout:
            return None
        self.timed_out_after = self._timeout
        return "stall"

    def stop(self, cause: Cause) -> None:
        super().stop(cause)
        self.poll()
