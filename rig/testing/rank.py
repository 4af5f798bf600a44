"""One rank of one test, from its process group to its last message."""

import json
import os
import time
import traceback
import warnings
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any, Literal

import msgspec
import pytest
import torch
from _pytest.runner import call_and_report

from rig import virtual
from rig.checks.exceptions import lost_peer
from rig.errors import UsageError
from rig.hooks import errors
from rig.rank import devices, rendezvous
from rig.rank.session import RankSession, prepare_fork
from rig.rank.spec import RankSpec
from rig.store.events import Crashed
from rig.testing import fixtures, marker, measuring, second_session, stacks, threads
from rig.testing.messages import DeviceChosen, Message, Reported, TestSpec, Warned
from rig.training.strategies import RankInfo

# A rank that exited at once could break the connection of one that is still receiving. One that waited for ever would
# turn a collective that it never enters into a hang.
_LINGER_SECONDS = 5.0


def run(spec: TestSpec) -> int:
    session = second_session.collected(spec.invocation)
    item = session.items.get(spec.names)
    if not isinstance(item, pytest.Function):
        reason = "\n".join(session.problems) or "The ids of its parameters must be the same in every process."
        os.write(2, f"A rank did not find {'::'.join(spec.names)} in its module. {reason}\n".encode())
        return 1
    session.restore_randomness()
    runner = Runner(spec, item.config)
    item.config.pluginmanager.register(runner)
    item.config.pluginmanager.register(fixtures.Delivery(item, spec))
    with stacks.dumped_on_exit(prepare_fork(spec.files(spec.rank))):
        with measuring.measured(spec):
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        spec.files(spec.rank).done.touch()
        deadline = time.monotonic() + (0 if runner.failed else _LINGER_SECONDS)
        for rank in range(spec.options.world_size):
            while not spec.files(rank).done.exists() and time.monotonic() < deadline:
                time.sleep(0.001)
    return 0


class Runner:
    """A pytest plugin that runs the three phases, and sends their reports to the first session."""

    def __init__(self, spec: TestSpec, config: pytest.Config) -> None:
        self._spec, self._config = spec, config
        self._outbox = spec.files(spec.rank).messages.open("ab", buffering=0)
        self._error: BaseException | None = None
        self._journaled: BaseException | None = None
        self._checks = ExitStack()
        self._devices = ExitStack()  # never closed: that takes time, and the process ends with the test
        self._threads = threads.Errors(enabled=spec.options.checked)
        self.failed = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        if self._phase(item, "setup") and not item.config.getoption("setuponly", False):
            self._phase(item, "call")
        self._phase(item, "teardown", nextitem=None)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        with self._checks:  # they see the models that fixtures build, and go on into the call
            with self._threads.raised():
                result = yield
            self._checks = self._checks.pop_all()
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        with self._checks:
            try:
                with self._threads.raised():
                    return (yield)
            except BaseException as error:
                self._journaled = error
                raise

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        with self._threads.raised():
            result = yield
            if not self.failed:
                self._threads.join()
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        self._error = call.excinfo.value if call.excinfo else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Only subtests are logged here."""
        if report.failed:
            self._report(report, subtest=True)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            categories = tuple((base.__module__, base.__name__) for base in warning_message.category.__mro__)
            text, filename, line = str(warning_message.message), warning_message.filename, warning_message.lineno
            self._send(Warned(text, categories, filename, line))

    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_rank(self) -> None:
        """This is not a wrapper hook, since pytest's own wrappers must have begun before anything is raised."""
        spec, options = self._spec, self._spec.options
        try:
            kind = devices.choose(options.device, options.world_size)
        except UsageError as error:
            pytest.skip(str(error))
        self._send(DeviceChosen(kind))
        device = torch.device("cpu" if kind == "cpu" else f"cuda:{spec.rank}")
        own = RankSpec(
            folder=str(spec.folder.path),
            run_id=spec.run_id,
            attempt=0,
            rank=spec.rank,
            ranks=options.world_size,
            virtual_gpus=options.world_size if kind == "virtual" else 0,
            on_gpus=kind == "cuda",
        )
        if options.checked:
            session = self._checks.enter_context(RankSession(own, device=str(device)))
            self._devices.callback(session.close)
            session.observer.models.discover()
        elif own.virtual_gpus:
            self._devices.enter_context(virtual.virtual_gpus(own.virtual_gpus))
        if kind != "cpu":
            torch.cuda.set_device(device)
        store = rendezvous.open_store(own, timeout := options.timeout or 0, one_node=True)
        rank_info = RankInfo("ddp", options.world_size, spec.rank, device)
        devices.connect(rank_info, options.backend, store, timeout)
        self._config.stash[marker.PLACE] = marker.Place(spec.rank, options.world_size, device)

    def _phase(self, item: pytest.Item, when: Literal["setup", "call", "teardown"], **keywords: Any) -> bool:
        exits = False
        try:
            report = call_and_report(item, when, log=False, **keywords)
        except (pytest.exit.Exception, KeyboardInterrupt) as error:  # pytest lets these through
            exits, self._error = isinstance(error, pytest.exit.Exception), error
            text = str(error) if exits else traceback.format_exc()
            report = pytest.TestReport(item.nodeid, item.location, {}, "failed", text, when, stop=time.time())
        self._report(report, exits=exits)
        return report.passed

    def _report(self, report: pytest.TestReport, *, subtest: bool = False, exits: bool = False) -> None:
        report.user_properties = [(name, _plain(value)) for name, value in report.user_properties]
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        kept = {
            key: data[key] for key in ("outcome", "longrepr", "sections", "user_properties", "wasxfail") if key in data
        }
        message = Reported(str(report.when), kept, report.stop or time.time(), subtest=subtest, exits=exits)
        if (error := self._error) is not None and error.__traceback__ is not None:
            message.error = "".join(traceback.format_exception_only(error)).strip()
            message.journaled = error is self._journaled
            message.stack = stacks.of_traceback(error.__traceback__)
            message.lost_peer = isinstance(error, RuntimeError) and lost_peer(Crashed(errors=[errors.outline(error)]))
        self.failed |= message.raised
        self._send(message)

    def _send(self, message: Message) -> None:
        # The standard encoder takes lone surrogates, which the text of an error may hold.
        self._outbox.write(json.dumps(msgspec.to_builtins(message, enc_hook=repr)).encode() + b"\n")


def _plain(value: object) -> object:
    return value if isinstance(value, str | int | float | bool | None) else str(value)
