"""`rig record`: stores a script's first steps, and how far rounding moves them."""

import secrets
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from rig.errors import CannotStart, UsageError
from rig.launch import interrupts, outside, process_tree
from rig.launch.watch.extra_runs import ExtraRuns, find_protection
from rig.launch.watch.request import Request
from rig.parity import places, shards
from rig.parity.routes import PERTURBATIONS, Replay, Routes
from rig.parity.shards import Run
from rig.parity.steps import NoVerdict
from rig.store.folder import RunFolder, missing_folders, remove_empty
from rig.store.recording import Recording, RecordingFolder, RecordingIndex
from rig.store.traces import Trace, TraceFolder

_FLOAT32_PERTURBATION = 2.0**-21  # the share by which a perturbation of 1 moves a float32 weight
_ROUNDED_OTHERWISE = 1 / 64  # the share of the weights that should round to another value under mixed precision


def record(request: Request) -> tuple[Path, int]:
    """Returns the recording's folder and its size in bytes. A failure leaves nothing."""
    if (launch := outside.find()) is not None and launch.ranks > 1:
        raise UsageError(f"`rig record` starts the ranks itself. Use --nproc-per-node in place of {launch.launcher}.")
    source = None if request.like is None else _source(RunFolder.at(request.like, "").path)
    protection, out = find_protection(request), RunFolder.at(request.out, request.name)
    folder, made, own_id = RecordingFolder(out.path), missing_folders(out.path), secrets.token_hex(8)
    if source is not None:
        request = replace(request, max_steps=request.max_steps or len(source.run[0].steps))
    origin = own_id if source is None else source.index.origin
    index = RecordingIndex(id=own_id, origin=origin, command=request.command or "", emulated=bool(request.virtual_gpus))
    process_tree.adopt_orphans()
    with interrupts.deferred():
        _claim(out)
        try:
            with tempfile.TemporaryDirectory(prefix="rig-") as scratch:
                stored = (folder if source is None else RecordingFolder(Path(source.name))).run
                _make(ExtraRuns(request, request.nproc_per_node, protection, Path(scratch), stored), source, folder)
            return out.path, folder.finish(index)
        except (NoVerdict, OSError) as reason:
            raise CannotStart(f"Nothing was recorded: {reason}.") from None
        finally:
            if not folder.index.exists():
                for each in (folder.run, *map(folder.perturbed, PERTURBATIONS)):
                    shutil.rmtree(each.path, ignore_errors=True)
                remove_empty(made)


def _source(path: Path) -> Recording:
    source = RecordingFolder(path).load((), weights=True)
    if source.index.origin != source.index.id:
        raise UsageError(
            f"--like: {path} is a replay itself, and holds no samples. Name the recording that it replays: "
            "`rig diff` also compares two replays of one recording."
        )
    return source


def _claim(out: RunFolder) -> None:
    """Of two recordings that race for an empty folder, one is refused."""
    try:
        out.path.mkdir(parents=True, exist_ok=True)
        if any(out.path.iterdir()):
            raise UsageError(f"--out: {out.path} is not empty. Choose another folder.")
        RecordingFolder(out.path).perturbed(PERTURBATIONS[0]).path.mkdir()
    except OSError as error:
        raise out.unwritable(error) from None


def _make(runs: ExtraRuns, source: Recording | None, folder: RecordingFolder) -> None:
    if source is None:
        base, run = Replay(), runs.record()
        if own := places.by_rank(run):
            run = runs.record(own)
    else:
        base, run = _replayed(runs, source.run)
        _save(run, folder.run)
    for size in PERTURBATIONS:
        perturbed = runs.replay(replace(base, perturbation=size * _scale(run[0])), "measuring rounding")
        _save(perturbed, folder.perturbed(size))


def _replayed(runs: ExtraRuns, source: Run) -> tuple[Replay, Run]:
    """The first try assumes that the ranks divide the model and the samples as the recorded ones did."""
    recorded = [each.places for each in source]
    runs.places, runs.follows = (
        None if places.keep_names(recorded) else recorded,
        tuple(each.follows for each in source),
    )
    base, run = Routes(source, runs.replay).replayed("replaying the recording")
    own = None if runs.places else places.by_rank(run)
    if own and not places.keep_names(own):  # replicas that have diverged, or shards that the recording lacks
        own = None
    if len(run) == 1 or not (own or shards.is_sharded([*source, *run])):
        return base, run
    runs.places = own or runs.places
    runs.follows = tuple(each.follows for each in runs.probe())
    if own or runs.follows != tuple(each.follows for each in run):
        return Routes(source, runs.replay).replayed("replaying the recording, as these ranks divide it")
    return base, run


def _scale(trace: Trace) -> int:
    """Mixed precision would round away a perturbation that is sized for the weights' own dtype."""
    unit = max([_FLOAT32_PERTURBATION, *trace.epsilons.values()])
    return max(1, round(_ROUNDED_OTHERWISE * max(trace.precisions.values(), default=0.0) / unit))


def _save(run: Run, folder: TraceFolder) -> None:
    folder.path.mkdir(exist_ok=True)
    for trace in run:
        folder.save(trace)
