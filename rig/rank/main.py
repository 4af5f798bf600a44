"""A rank's process from start to end, and the trial that comes before any rank."""

import faulthandler
import os
import pickle
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from rig import virtual
from rig.config.schema import Config
from rig.errors import CannotStart, UsageError
from rig.hooks.observer import Observer
from rig.rank import devices, rendezvous
from rig.rank.assignment import Assignment, TrialResult
from rig.rank.loop import Loop
from rig.rank.session import choose_meter, open_journal
from rig.store.events import Approximated, Started
from rig.store.folder import STACK_SIGNAL, RankFolder
from rig.training import loading
from rig.training.strategies import RankInfo, running_as


def try_out(config: Config, workload: dict[str, Any] | bytes, gpus: int, answer: Path) -> int:
    """Load the workload as a rank would, and write down the clearance or the refusal."""
    result: TrialResult | UsageError | CannotStart
    try:
        device = devices.choose(config.device, gpus)
        with devices.provide(device, config.world_size, on_note=lambda what, reason: None):
            rank_local = loading.load(workload).rank_local
        result = TrialResult(device, [rank_local] if isinstance(rank_local, str) else list(map(str, rank_local)))
    except UsageError as error:
        result = UsageError(str(error))
    except CannotStart as error:
        result = error
    except virtual.UnsupportedTorch as error:
        result = UsageError(f"device={config.device}: {error} Use device=cuda or device=cpu, or another torch.")
    answer.write_bytes(pickle.dumps(result))
    return 0


def train(assignment: Assignment) -> int:
    """Run one rank, and return its exit status."""
    config, folder = assignment.config, assignment.folder.rank(assignment.attempt, assignment.rank)
    _dump_stacks_to(folder)
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():  # torch read it before this process was forked
        torch.set_num_threads(max(1, int(threads)))
    meter = choose_meter(on_gpus=assignment.device == "cuda")
    observer = Observer(open_journal(folder.journal, assignment.run_id, assignment.rank, meter).write, meter)
    recorder = observer.recorder
    device = devices.of_rank(assignment)
    rank_info = RankInfo(config.strategy, config.world_size, assignment.rank, torch.device(device))
    recorder.emit(Started(torch=str(torch.__version__), device=device, emulated=assignment.device == "virtual"))

    def note(what: str, reason: str) -> None:
        recorder.emit(Approximated(what=what, reason=reason))

    with ExitStack() as stack:
        stack.enter_context(devices.provide(assignment.device, config.world_size, note))
        stack.enter_context(observer.installed())
        stack.enter_context(running_as(rank_info))
        if rank_info.device.type == "cuda":
            torch.cuda.set_device(rank_info.device)
        try:
            recorder.phase("loading the workload")
            workload = loading.load(assignment.workload)
            Loop(workload, config, rank_info, observer).run(rendezvous.store(assignment))
        except BaseException as error:
            traceback.print_exc()
            observer.journal_crash(error)
            return 1
        observer.journal_finish()
    return 0


def _dump_stacks_to(folder: RankFolder) -> None:
    file = folder.stack.open("w")  # faulthandler keeps it open
    faulthandler.enable(file)
    faulthandler.register(STACK_SIGNAL, file)
