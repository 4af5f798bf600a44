"""Starts pytest again outside its first process, and has it collect one module.

Normally this happens once for a module, in a template from which the ranks of each test are forked.
"""

import importlib
import io
import os
import random
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pytest
import torch
from _pytest.config import _prepareconfig, create_terminal_writer

from rig.launch.fork import server
from rig.testing import marker
from rig.testing.messages import Invocation

# These select tests, take over the terminal or write files: all of that is the first session's job.
_OVERRIDES: dict[str, Any] = {
    **dict.fromkeys(("lf", "failedfirst", "cacheclear", "stepwise", "stepwise_skip", "stepwise_reset"), False),
    **dict.fromkeys(("usepdb", "trace", "distload"), False),
    **dict.fromkeys(("basetemp", "xmlpath", "report_log", "htmlpath", "pastebin", "numprocesses"), None),
    "capture": "no",
    "cov_source": [],
    "dist": "no",
    "log_file_mode": "a",
    "timeout": 0,
}


class SecondSession:
    """A pytest plugin, and the tests that it saw."""

    def __init__(self, invocation: Invocation) -> None:
        self.items: dict[tuple[str, ...], pytest.Item] = {}
        self.problems: list[str] = []
        before, here = _random_states(), Path.cwd()
        os.chdir(invocation.folder)
        self.config = config = _prepareconfig(invocation.arguments, [*invocation.plugins, self])
        _override(config.option)
        if invocation.worker is not None:
            config.workerinput, config.workeroutput = invocation.worker, {}  # type: ignore[attr-defined]
        session = pytest.Session.from_config(config)
        config._do_configure()
        config._tmp_path_factory._basetemp = invocation.basetemp  # type: ignore[attr-defined]  # or it is emptied
        if reporter := config.pluginmanager.get_plugin("terminalreporter"):
            reporter._tw = create_terminal_writer(config, io.StringIO())
        config.hook.pytest_sessionstart(session=session)
        session.perform_collect([str(invocation.module)])
        os.chdir(here)
        self._seeded = {name: state for name, state in _random_states().items() if state != before[name]}

    def restore_randomness(self) -> None:
        """As in a fresh process: ranks draw different numbers, unless importing the tests set a seed."""
        if "torch" not in self._seeded:
            torch.default_generator.seed()
        if "numpy" not in self._seeded:
            np.random.seed()
        if "python" in self._seeded:  # a fork seeds it anew
            random.setstate(self._seeded["python"])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        early_config.stash[marker.SECOND_SESSION] = True
        _override(early_config.known_args_namespace)
        return (yield)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.items[marker.names(item)] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.problems.append(report.longreprtext)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True  # the first session applies the timeout


_sessions: list[SecondSession] = []


def collected(invocation: Invocation) -> SecondSession:
    if not _sessions:
        _sessions.append(SecondSession(invocation))
    return _sessions[0]


def serve(invocation: Invocation, ready: Path, preloaded: str) -> int:
    """Serve as the template, with the client's socket as stdin. If it cannot fork, it exits and each rank collects."""
    descriptor = os.dup(0)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    importlib.import_module(preloaded)  # once, and not in each rank
    if not collected(invocation).problems and _can_fork():
        ready.touch()
        server.answer_jobs(descriptor)
    return 1


def _can_fork() -> bool:
    """False if an import has started threads, as a large torch operation does, or has used CUDA."""
    process = psutil.Process()
    # Even `torch.cuda.is_available()` breaks CUDA in a fork. Only an open device file shows that it was called.
    opened = [os.path.realpath(link) for link in Path("/proc/self/fd").glob("*")]
    driver = any(path.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dxg")) for path in opened)
    return process.num_threads() == 1 and not process.children() and not driver and not torch.cuda.is_initialized()


def _override(options: Any) -> None:
    vars(options).update({key: value for key, value in _OVERRIDES.items() if hasattr(options, key)})


def _random_states() -> dict[str, Any]:
    return {
        "torch": torch.initial_seed(),
        "numpy": np.random.get_state(legacy=False)["state"]["key"].tobytes(),
        "python": random.getstate(),
    }
