"""Makes parity's extra runs of a script, in which no write reaches the user's files."""

import itertools
import re
import shutil
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import msgspec

from rig import sandbox
from rig.errors import CannotStart, Interrupted, UsageError
from rig.launch import interrupts, notices, outside
from rig.launch.fork import client
from rig.launch.fork.jobs import Job
from rig.launch.processes import Rank
from rig.launch.stalls import StallDetector
from rig.launch.supervisors.base import Supervisor
from rig.launch.watch import variables
from rig.launch.watch.request import Request
from rig.parity import shards
from rig.parity.places import Places, differ
from rig.parity.routes import Replay
from rig.parity.shards import Run
from rig.parity.steps import NoVerdict
from rig.replay.script import world_size
from rig.replay.script.spec import SEVERAL_RANKS, TraceSpec, WorldSize
from rig.store.folder import RankFolder, read_shared, size_shared
from rig.store.reader import tail_text
from rig.store.records import Cause
from rig.store.traces import TraceFolder

STEPS = 5  # without --max-steps
INTERRUPTED = "The run was interrupted during the extra runs, before the training began."
_FULL_BYTES = 1 << 20  # a folder with less free space counts as full
_STALL_SECONDS = 600.0  # without --timeout
_LEAST_START_SECONDS = 120.0  # before the first forward pass, whatever --timeout is
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*|The script exited.*)", re.MULTILINE)
_PROCESS_FAILED = re.compile(r"^Process \S+:$", re.MULTILINE)  # multiprocessing prints it above a traceback


class SeveralRanks(Exception):
    """The script cannot be run as one process, so no other replay would give a verdict."""


def find_protection(request: Request) -> sandbox.Method | None:
    try:
        method = sandbox.find()
    except OSError as error:
        raise CannotStart(f"the extra runs cannot use the temporary folder: {error}. Set TMPDIR to another.") from None
    if method is None and not request.unprotected:
        raise UsageError(
            "parity runs the script several more times, and this machine offers neither mount namespaces nor Landlock "
            "to keep those runs from changing your files. They could overwrite a checkpoint, leave one half written, "
            "or save one from which the real run then resumes. If the script writes nothing that you need, "
            "add --unprotected."
        )
    return None if request.unprotected and method == "landlock" else method  # under it, a script that saves fails


class ExtraRuns:
    def __init__(
        self,
        request: Request,
        ranks: int | None,
        protection: sandbox.Method | None,
        scratch: Path,
        stored: TraceFolder | None = None,
    ) -> None:
        """`ranks` is None for a script that starts its own. `stored` is where `rig record` keeps the recording."""
        self._request, self._ranks, self._protection, self._scratch = request, ranks, protection, scratch
        self._numbers, self._recording = itertools.count(1), stored or TraceFolder(scratch / "recording")
        self._stored = stored is not None
        self._has_ranks, self._manual, self._direct, self._variables = True, False, False, False
        self.world_size: WorldSize | None = None
        """It is known after the recording."""
        self.places: Places | None = None
        self.follows: tuple[int | None, ...] = ()
        """With `places`, what the ranks of a replay are told."""

    def record(self, places: Places | None = None, variables: bool = False) -> Run:
        """With either argument, it is made again. Each rank then also saves the tensors that the script shards by
        hand, or its batches as the training loop holds them."""
        self.places, self.follows, self._variables = places, (), variables
        if places or variables:
            shutil.rmtree(self._recording.path)
        what = "the batches in the script's variables" if variables else "the shards" if places else "the first steps"
        run = self._run(self._recording, None, Replay(), f"recording {what}")
        if not run[0].steps:  # its first step showed what the recording has to look for
            self._manual, self._direct = run[0].manual, run[0].direct
            shutil.rmtree(self._recording.path)
            run = self._run(self._recording, None, Replay(), "recording the script's own updates or calls of forward")
        if shards.is_sharded(run) or len(shards.data_ranks(run)) < len(run):
            for trace in run:
                self._recording.save(trace)
        self.follows = tuple(each.follows for each in run)
        self._has_ranks = len(run) > 1
        self.world_size = world_size.find(self._request.target, max(len(run), run[0].replicas))
        return run

    def probe(self) -> Run:
        """The script's own first steps, apart from any recording."""
        self.follows = ()
        return self._run(None, None, Replay(), "finding how the ranks divide the model and the samples")

    def replay(self, replay: Replay, purpose: str) -> Run:
        return self._run(None, self._recording, replay, purpose)

    def _run(self, folder: TraceFolder | None, source: TraceFolder | None, replay: Replay, purpose: str) -> Run:
        number, began = next(self._numbers), time.monotonic()
        own = RankFolder(self._scratch / f"run-{number}")
        folder = folder or TraceFolder(own.path / "traces")
        for each in (own.path / "writes", folder.path):
            each.mkdir(parents=True)
        if self.places and not replay.one_process:
            folder.places.write_bytes(msgspec.json.encode(self.places))
        notices.say(f"extra run {number}{'' if self._protection else ' (unprotected)'}: {purpose}")
        supervisor = _TraceSupervisor(folder, self._request.timeout or _STALL_SECONDS)
        cause: Cause = "interrupt"
        try:
            supervisor.ranks.append(Rank(client.server().start(self._job(folder, source, replay, own)), own))
            cause = supervisor.watch()
        finally:
            supervisor.stop(cause)
            is_full = shutil.disk_usage(own.path).free < _FULL_BYTES
            sandbox.remove(own.path / "writes")
            folder.places.unlink(missing_ok=True)
        if cause == "interrupt":
            raise Interrupted(INTERRUPTED)
        name, ending = f"the extra run ({purpose})", supervisor.ranks[0].ending
        if is_full and not supervisor.is_complete():  # its log may have no room for the error either
            raise NoVerdict(f"{name} filled the temporary folder {self._scratch.parent}; set TMPDIR to a larger one")
        if cause == "stall":
            raise NoVerdict(f"{name} made no progress, and was ended after {time.monotonic() - began:.0f} s")
        log = tail_text(own.log, 1 << 20)
        if asked := re.search(f"Error: ({SEVERAL_RANKS}.*)", log):
            raise SeveralRanks(asked[1])
        # A script that only joins its processes exits with 0 after they have failed.
        rank_failed = self._ranks is None and _PROCESS_FAILED.search(log)
        if not supervisor.is_complete() and ending is not None and (ending.status or rank_failed):
            error = _ERROR.search(log)
            raise NoVerdict(f"{name} failed: {error[1][:300] if error else f'its status was {ending.status}'}")
        try:
            run = folder.load()
        except UsageError:
            raise NoVerdict(f"in {name}, not every rank updated its weights after a module's forward pass") from None
        if not run[0].steps and (run[0].manual, run[0].direct) != (self._manual, self._direct):
            return run
        if reason := shards.unjoinable(run):
            raise NoVerdict(reason)
        if source is None and (shards.is_sharded(run) or differ(run)):
            run = shards.with_followers(run)
        return shards.joined(run) if shards.is_sharded(run) else run

    def _job(self, folder: TraceFolder, source: TraceFolder | None, replay: Replay, own: RankFolder) -> Job:
        request = self._request
        one_gpu = replay.one_process and self._has_ranks  # DataParallel may name its GPUs
        spec = TraceSpec(
            folder=str(folder.path),
            steps=request.max_steps or STEPS,
            virtual_gpus=min(request.virtual_gpus or 0, 1 if one_gpu else sys.maxsize),
            source=None if source is None else str(source.path),
            world_size=self.world_size if replay.one_process else None,
            stored=self._stored,
            follows=self.follows,
            manual=self._manual,
            direct=self._direct,
            variables=self._variables,
            **asdict(replay),
        )
        count = self._ranks and (1 if replay.one_process else self._ranks)
        base = variables.of_extra_run(starts_ranks=not count, one_gpu=one_gpu)
        ranks = [variables.as_torchrun(base, "extra", rank, count, 0) for rank in range(count)] if count else [{}]
        if count and (launch := outside.find()) and launch.launcher == "srun":
            ranks = [each | variables.as_srun(rank, count) for rank, each in enumerate(ranks)]
        added = [{name: value for name, value in each.items() if base.get(name) != value} for each in ranks]
        target = [*request.target, *(request.parity_args if replay.one_process else [])]
        arguments = spec, target, added, self._protection, own.path / "writes"
        job = Job.of("rig.rank.script.extra_run:run", *arguments, log=own.log, argv=target, environment={})
        return replace(job, environment=base)


class _TraceSupervisor(Supervisor[Rank]):
    """Its one process starts the ranks, and exits as soon as one of them fails."""

    poll_seconds = 0.02

    def __init__(self, folder: TraceFolder, timeout: float) -> None:
        super().__init__("extra")
        self._folder, self._timeout = folder, timeout
        self._detector = StallDetector(lambda: size_shared(folder.progress))

    def is_complete(self) -> bool:
        ranks = int(read_shared(self._folder.done(0)) or 0)
        return bool(ranks) and all(self._folder.done(rank).exists() for rank in range(ranks))

    def is_done(self) -> bool:
        return not self.running or self.is_complete()

    def stop_requested(self) -> Cause | None:
        return "interrupt" if interrupts.have_arrived() else None

    def check_progress(self) -> Cause | None:
        limit = self._timeout if self._folder.progress.exists() else max(self._timeout, _LEAST_START_SECONDS)
        return "stall" if self._detector.measure() > limit else None
