"""The process from which the ranks of one module's tests are forked: a child of the fork server that has imported
the module and run none of its tests."""

import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest

from rig.launch.fork import client
from rig.launch.fork.jobs import Job
from rig.launch.processes import POLL_SECONDS
from rig.testing.messages import Invocation

_IMPORT_SECONDS = 300


class Template:
    def __init__(self, item: pytest.Item) -> None:
        config, given = item.config, item.config.invocation_params
        self.invocation = Invocation(
            arguments=list(given.args),
            plugins=[plugin for plugin in given.plugins or () if isinstance(plugin, str)],
            folder=given.dir,
            module=item.path,
            basetemp=config._tmp_path_factory.getbasetemp(),  # type: ignore[attr-defined]
            worker=getattr(config, "workerinput", None),
        )
        self._base = client.server()
        with tempfile.TemporaryDirectory(prefix="rig-") as scratch:
            self._ready = Path(scratch, "ready")
            self._own = client.ForkServer(self._boot)
            try:
                deadline = time.monotonic() + _IMPORT_SECONDS
                while self._own.alive and not self._ready.exists() and time.monotonic() < deadline:
                    time.sleep(POLL_SECONDS)
            finally:
                if not self._ready.exists():
                    self.close()

    def serves(self, item: pytest.Item) -> bool:
        return item.path == self.invocation.module and self._base is client.server()

    @property
    def server(self) -> client.ForkServer:
        """Without a template, ranks come from the fork server itself and import the module on their own."""
        return self._own if self._own.alive else self._base

    def close(self) -> None:
        self._process.send_signal(signal.SIGKILL)
        self._own.close()

    def _boot(self, descriptor: int) -> client.Child:
        function = "rig.testing.second_session:serve"
        job = Job.of(
            function, self.invocation, self._ready, "rig.testing.rank", log=None, argv=sys.argv, environment={}
        )
        # What an import prints has been shown once already, and the ranks raise its errors again.
        with self._ready.with_name("log").open("w") as log:
            self._process = self._base.start(replace(job, streams=(descriptor, log.fileno(), log.fileno())))
        return self._process
