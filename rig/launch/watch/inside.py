"""Watches a part of this very program. A thread supervises, in place of an outside process."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import NoReturn

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rig.errors import RunFailed
from rig.launch import attempts, joining, outside
from rig.launch.node_supervisor import Watched
from rig.launch.outside import LaunchInfo
from rig.launch.watch import waiting
from rig.launch.watch.following import Following
from rig.launch.watch.live_judge import LiveJudge
from rig.launch.watch.request import Request
from rig.patching import Patches
from rig.rank.script import exits
from rig.rank.script.agent import Agent
from rig.rank.script.order import Order
from rig.report.model import Report
from rig.store.folder import STACK_SIGNAL, RunFolder
from rig.store.records import Plan

_LEAVE = os._exit


class _ThisProcess:
    """It ends when the block does. To kill it only marks it, since it has yet to store the verdict."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.status: int | None = None

    def poll(self) -> int | None:
        return self.status

    def send_signal(self, number: int, /) -> None:
        if number == STACK_SIGNAL and self.status is None and signal.getsignal(number) == signal.SIG_DFL:
            os.kill(self.pid, number)
        elif number == signal.SIGKILL and self.status is None:
            self.status = -number


class Inside:
    def __init__(self, request: Request, announce: Callable[[Report], None]) -> None:
        self._request, self._show, self._me = request, announce, _ThisProcess()
        self._order: Future[Order | None] = Future()
        self._seated = threading.Event()
        self._run: tuple[RunFolder, Plan] | None = None
        self._verdict: Future[Report] = Future()
        self.report: Report | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        threading.Thread(target=self._supervise, name="rig.watch", daemon=True).start()
        if (order := self._order.result()) is None:  # the ranks could not meet; training goes on unwatched
            self._await_report()
            yield
            return
        status, agent = 1, None
        try:
            with Patches() as stack:
                agent = Agent(order)
                stack.callback(agent.detach)
                agent.attach(late=True)
                self._seated.set()
                exits.install(stack, agent.end, agent.progress)
                if order.rank is None:
                    stack.enter_context(order.exported())
                if self._request.fail_fast:
                    stack.callback(register_optimizer_step_pre_hook(self._fail_if_stopped).remove)
                try:
                    yield
                except BaseException as error:
                    status, blamed = exits.outcome(error, error.__context__)
                    agent.end(status, blamed)
                    raise
                agent.end(status := 0, None)
        finally:
            self._seated.set()
            self._me.status = status if self._me.status is None else self._me.status
            if os.getpid() == self._me.pid:  # a forked child has no supervisor thread
                self._await_report()

    def _await_report(self) -> Report:
        wait = waiting.Waiting(self._verdict)
        while self.report is None:
            if wait.is_over():
                self.report = self._verdict.result()
            elif self._run is not None and (report := wait.give_up(*self._run, waiting.PATIENCE_SECONDS)):
                self._announce(report)
                self.report = report
        return self.report

    def _announce(self, report: Report) -> None:
        if self.report is None:  # or else the block has ended without it
            self._show(report)

    def _fail_if_stopped(self, *_: object) -> None:
        if self._me.status is not None:
            raise RunFailed(str(self._await_report()))

    def _supervise(self) -> None:
        try:
            with closing(LiveJudge(self._request)) as live_judge:
                report = self._alone(live_judge) if (place := _place()) is None else self._joined(place, live_judge)
        except BaseException as error:
            (self._verdict if self._order.done() else self._order).set_exception(error)
            return
        self._verdict.set_result(report)
        if not self._order.done():
            self._order.set_result(None)
        elif self._me.status == -signal.SIGKILL and self._request.timeout and _stalled(report):
            _end_program(report.exit_code)

    def _alone(self, live_judge: LiveJudge) -> Report:
        folder = RunFolder.at(self._request.out, self._request.name)
        plan = attempts.begin(folder, self._request.plan())
        self._start(live_judge, folder, plan, None)
        self._announce(report := Following(self._me, folder, plan, lambda _: None).run(lambda: False, live_judge))
        return report

    def _joined(self, place: LaunchInfo, live_judge: LiveJudge) -> Report:
        out, plan = self._request.out, self._request.plan()
        plan.world_size = place.ranks
        return joining.join(
            place,
            out,
            plan,
            partial(self._start, live_judge),
            announce=self._announce,
            fail_fast=live_judge,
            watched=Watched(live_judge.inbox.heartbeats, waiting.PATIENCE_SECONDS),
            storage_problem=live_judge.inbox.close,
        )

    def _start(self, live_judge: LiveJudge, folder: RunFolder, plan: Plan, rank: int | None) -> _ThisProcess:
        self._run = folder, plan
        self._order.set_result(self._request.order(folder, plan, rank, live_judge.inbox))
        self._seated.wait()
        return self._me


def _place() -> LaunchInfo | None:
    if (place := outside.find()) is not None or not dist.is_initialized():
        return place
    rank, ranks = dist.get_rank(), dist.get_world_size()
    launch = os.environ.get("MASTER_PORT") or str(os.getppid())
    return LaunchInfo("the program", rank, ranks, rank, ranks, launch, address=os.environ.get("MASTER_ADDR", ""))


def _stalled(report: Report) -> bool:
    return any(each.code == "run.stall" for each in report.findings)


def _end_program(status: int) -> NoReturn:
    """No exception can reach a thread that is inside a collective."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    _LEAVE(status)
