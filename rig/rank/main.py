"""A rank's process from start to end, and the trial that comes before any rank."""

import pickle
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rig import virtual
from rig.config.schema import Config
from rig.errors import CannotStart, UsageError
from rig.rank import devices, rendezvous
from rig.rank.loop import Loop
from rig.rank.session import RankSession, prepare_fork
from rig.rank.workload_spec import TrialResult, WorkloadSpec
from rig.training import loading
from rig.training.strategies import SHARDING, RankInfo, Validated, running_as
from rig.training.workload import Workload


def load_once(config: Config, workload: dict[str, Any] | bytes, gpus: int, answer: Path) -> int:
    """Load the workload as a rank would, and store the result or the error."""
    result: TrialResult | UsageError | CannotStart
    try:
        device = devices.choose_for(config, gpus)
        with virtual.virtual_gpus(config.world_size) if device == "virtual" else nullcontext():
            loaded = loading.load(workload)
            rank_local = loaded.rank_local
            if config.strategy in SHARDING:
                _validate_model(config, loaded)
            if config.resume_world_size is not None and type(loaded).load is Workload.load:
                raise UsageError(
                    "resume_world_size tests the workload's own `save` and `load`, and it has none. The default "
                    "checkpoint is one file for each rank. docs/workloads.md shows one that any world size can load."
                )
        result = TrialResult(device, [rank_local] if isinstance(rank_local, str) else list(map(str, rank_local)))
    except UsageError as error:
        result = UsageError(str(error))
    except CannotStart as error:
        result = error
    except virtual.UnsupportedTorch as error:
        result = UsageError(f"device={config.device}: {error} Use device=cuda or device=cpu, or another torch.")
    answer.write_bytes(pickle.dumps(result))
    return 0


def _validate_model(config: Config, workload: Workload) -> None:
    """Refuse a model that the strategy cannot shard. Any other failure is left for the ranks to report."""
    try:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
        with running_as(RankInfo(config.strategy, 1, 0, torch.device("cpu"), trial=True)), suppress(Validated):
            workload.wrap(workload.model())
    except UsageError:
        raise
    except (Exception, SystemExit):
        traceback.print_exc()


def train(spec: WorkloadSpec) -> int:
    """Run one rank, and return its exit status."""
    prepare_fork(spec.run_folder.rank(spec.attempt, spec.rank))
    config, device = spec.config, devices.of_rank(spec)
    rank_info = RankInfo(config.strategy, config.world_size, spec.rank, torch.device(device))
    with running_as(rank_info), RankSession(spec, device=device, own_loop=True) as session:
        if rank_info.device.type == "cuda":
            torch.cuda.set_device(rank_info.device)
        session.observer.recorder.phase("loading the workload")
        loop = Loop(loading.load(spec.workload), config, rank_info, session.observer)
        loop.run(rendezvous.open_store(spec, config.timeout, one_node=spec.nodes == 1) if config.distributed else None)
    return 0
