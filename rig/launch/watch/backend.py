"""What `rig watch` and `rig.watch` share."""

import os
from abc import ABC
from pathlib import Path

from msgspec.structs import replace

from rig.checks import registry
from rig.launch.backend import Announce, Backend
from rig.launch.outside import LaunchInfo
from rig.launch.watch.request import Request
from rig.launch.watch.status_socket import StatusSocket
from rig.rank.script.spec import ScriptSpec
from rig.rank.spec import idle_seconds
from rig.report.model import Report
from rig.store.run import StoredRun

FOLDER_TIMEOUT_SECONDS = 30.0  # for a run's folder that does not answer, as on a stalled mount
_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # asking CUDA itself would keep the script from forking


class WatchBackend(Backend, ABC):
    poll_seconds = 0.05  # the supervisor shares its cores with the training

    def __init__(self, request: Request, launch: LaunchInfo | None, announce: Announce) -> None:
        plan = replace(request.plan(), world_size=launch.ranks) if launch else request.plan()
        super().__init__(plan, request.out, registry.load(request.check), launch, self._announce_once)
        self._request, self._announce, self._announced = request, announce, False
        self._status = StatusSocket()
        self.check_modules, self.fail_fast = request.check, request.fail_fast
        self.started: StoredRun | None = None
        """Set when this process has started all of its ranks."""

    def spec(self, run: StoredRun, rank: int, spool: Path | None, listener: int | None = None) -> ScriptSpec:
        request, visible = self._request, os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        return ScriptSpec(
            folder=str(run.folder.path),
            run_id=run.plan.run_id,
            attempt=run.plan.attempt,
            rank=rank,
            ranks=run.plan.ranks,
            every=request.every,
            light=request.light,
            probes=request.parity,
            max_steps=request.limit,
            virtual_gpus=request.virtual_gpus or 0,
            on_gpus=not request.virtual_gpus and visible and any(map(os.path.exists, _DRIVERS)),
            spool=None if spool is None else str(spool),
            idle_seconds=idle_seconds(run.plan),
            supervisor=os.getpid(),
            listener=listener,
            socket=self._status.name,
            token=self._status.token,
            folder_timeout=FOLDER_TIMEOUT_SECONDS,
        )

    def heartbeats(self) -> int:
        return self._status.counts["heartbeat"]

    def changes(self) -> int:
        return self._status.counts["change"]

    def has_reached_limit(self) -> bool:
        return bool(self._status.counts["limit"])

    def close(self) -> str:
        return self._status.close()

    def _announce_once(self, report: Report) -> None:
        """A supervisor that was blocked on the folder may finish after the report of that timeout was shown."""
        if not self._announced:
            self._announced = True
            self._announce(report)
