"""One watched script, from its request to its report."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from msgspec import structs

from rig.checks import judge
from rig.errors import UsageError
from rig.launch import attempts, joining, notices, outside, process_tree, verdicts
from rig.launch.node_supervisor import Watched
from rig.launch.outside import LaunchInfo
from rig.launch.supervisor import Rank, Supervisor
from rig.launch.watch import variables, waiting
from rig.launch.watch.following import POLL_SECONDS, Following
from rig.launch.watch.live_judge import LiveJudge
from rig.launch.watch.processes import Script
from rig.launch.watch.relay import Relay, relaying
from rig.launch.watch.request import Request
from rig.rank.watchdog import is_running
from rig.report.model import Report
from rig.store.folder import RunFolder, read_shared, stat_shared
from rig.store.records import Cause, Plan
from rig.store.run import StoredRun

_OnStart = Callable[[RunFolder, Plan], None]


def run(request: Request, announce: Callable[[Report], None]) -> Report:
    """Under an outside launch, only one process calls `announce`."""
    place = outside.find()
    if place is not None and request.nproc_per_node is not None:
        raise UsageError(f"--nproc-per-node starts ranks, and {place.launcher} has already. Drop one of the two.")
    process_tree.adopt_orphans()
    with relaying() as relay:
        report = _Job(request, place, relay, announce).wait()
    own = relay.scripts[-(request.nproc_per_node or 1) :]  # those of --parity's one-rank run come first
    if report.checks["run"].status != "passed" and (relay.arrived or any(each.poll() != 0 for each in own)):
        process_tree.end_children()
    else:
        for script in relay.scripts:
            script.release()
    return report


class _Job:
    """A thread supervises. The main thread touches no file, so it passes signals on even while a mount is stalled."""

    def __init__(
        self, request: Request, place: LaunchInfo | None, relay: Relay, announce: Callable[[Report], None]
    ) -> None:
        self._request, self._place, self._relay, self._announce = request, place, relay, announce
        self._started: tuple[RunFolder, Plan] | None = None  # once all of this supervisor's scripts are
        self._verdict: Future[Report] = Future()

    def wait(self) -> Report:
        threading.Thread(target=self._supervise, daemon=True).start()
        relay, wait = self._relay, waiting.Waiting(self._verdict)
        while not wait.is_over():
            relay.pass_on()
            if self._started is None or any(is_running(rank.process.pid) for rank in relay.ranks):
                continue
            peers_may_work = self._place is not None and not relay.arrived and relay.scripts[-1].poll() == 0
            patience = waiting.LAUNCH_PATIENCE_SECONDS if peers_may_work else waiting.PATIENCE_SECONDS
            if report := wait.give_up(*self._started, patience):
                if self._place is None or self._place.local_rank == 0:
                    self._announce(report)
                return report
        return self._verdict.result()

    def _supervise(self) -> None:
        request, relay = self._request, self._relay
        try:
            if self._place is None:
                folder = RunFolder.at(request.out, request.name)
                self._announce(report := _run_here(request, folder, os.environ, relay, self._on_start))
            else:
                report = _join(request, self._place, relay, self._announce, self._on_start)
        except BaseException as error:
            self._verdict.set_exception(error)
        else:
            self._verdict.set_result(report)

    def _on_start(self, folder: RunFolder, plan: Plan) -> None:
        self._started = folder, plan


def _run_here(
    request: Request, folder: RunFolder, environment: Mapping[str, str], relay: Relay, on_start: _OnStart
) -> Report:
    plan = attempts.begin(folder, request.plan())
    try:
        _run_reference(request, folder, plan, relay)
        relay.folders = []
        with contextlib.closing(LiveJudge(request)) as live_judge:
            if plan.ranks:
                _run_ranks(request, folder, plan, environment, relay, live_judge, on_start)
                return verdicts.conclude(folder, judge.judge(StoredRun(folder, plan)), live_judge.inbox.close())
            order, own = request.order(folder, plan, None, live_judge.inbox), folder.script(plan.attempt)
            first = Script(_target(request), environment, order, own, relay)
            on_start(folder, plan)
            return Following(first, folder, plan, relay.add_rank).run(relay.gives_up, live_judge)
    except OSError as error:
        return verdicts.conclude(folder, verdicts.unstarted(folder, plan, str(error)))


def _run_ranks(
    request: Request,
    folder: RunFolder,
    plan: Plan,
    environment: Mapping[str, str],
    relay: Relay,
    live_judge: LiveJudge,
    on_start: _OnStart,
) -> None:
    fail_fast = partial(live_judge, folder, plan)
    supervisor = Supervisor(plan.run_id, plan.timeout, relay.gives_up, fail_fast, live_judge.inbox.heartbeats)
    relay.folders = [folder.rank(plan.attempt, rank) for rank in range(plan.ranks)]
    cause: Cause = "interrupt"
    try:
        with variables.listening("127.0.0.1") as listener:
            for rank, own in enumerate(relay.folders):
                order = request.order(folder, plan, rank, live_judge.inbox, None if rank else listener.fileno())
                given = variables.as_torchrun(environment, plan, rank, listener.getsockname()[1])
                supervisor.add(Rank(Script(_target(request), given, order, own, relay), own))
        on_start(folder, plan)
        cause = supervisor.watch(lambda: None, POLL_SECONDS)
    finally:
        supervisor.stop(cause)


def _join(
    request: Request, place: LaunchInfo, relay: Relay, announce: Callable[[Report], None], on_start: _OnStart
) -> Report:
    def start(folder: RunFolder, plan: Plan, rank: int) -> Script:
        def give_up() -> bool:
            return bool(relay.arrived or read_shared(folder.stop(plan.attempt)))

        if rank == 0:
            _run_reference(request, folder, plan, relay)
        while request.parity and not stat_shared(folder.reference.judged(0)) and not give_up():
            time.sleep(0.2)
        environment, listener = dict(os.environ), None
        if place.launcher == "srun":
            environment, listener = variables.under_srun(place, folder, plan, give_up)
        relay.folders = [folder.rank(plan.attempt, each) for each in range(plan.ranks)]
        with listener or contextlib.nullcontext():
            order = request.order(folder, plan, rank, live_judge.inbox, listener.fileno() if listener else None)
            script = Script(_target(request), environment, order, relay.folders[rank], relay)
        on_start(folder, plan)
        return script

    plan = structs.replace(request.plan(), world_size=place.ranks)
    terms = f"--every {request.every}\n--parity {request.parity}\n--virtual-gpus {request.virtual_gpus}"
    with contextlib.closing(LiveJudge(request)) as live_judge:
        return joining.join(
            place,
            request.out,
            plan,
            start,
            announce=announce,
            fail_fast=live_judge,
            terms=terms,
            gives_up=relay.gives_up,
            watched=Watched(live_judge.inbox.heartbeats, waiting.LAUNCH_PATIENCE_SECONDS),
            storage_problem=live_judge.inbox.close,
        )


def _run_reference(request: Request, folder: RunFolder, plan: Plan, relay: Relay) -> None:
    """A restart finds it done."""
    if not request.parity:
        return
    if not folder.reference.plan.exists():
        notices.say(
            "--parity runs the script on one rank first, so whatever it writes or sends happens twice. "
            "That run also uses up any piped input."
        )
        alone = replace(
            request,
            target=[*request.target, *request.parity_args],
            nproc_per_node=1 if plan.ranks else None,
            virtual_gpus=request.virtual_gpus and 1,
            parity=False,
            require=[],
            sketches=True,
            fail_fast=False,
            command=None,
        )
        _run_here(alone, folder.reference, variables.for_one_rank(), relay, lambda *_: None)
    with contextlib.suppress(OSError):  # an empty file needs no space
        folder.reference.judged(0).touch()


def _target(request: Request) -> list[str]:
    """torchrun makes its ranks' output unbuffered."""
    unbuffered = request.nproc_per_node or getattr(sys.stdout, "write_through", False)
    return ["-u", *request.target] if unbuffered else request.target
