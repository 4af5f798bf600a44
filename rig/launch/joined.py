"""A Workload's run under an outside torchrun or srun."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rig.config.compose import to_yaml, with_world_size
from rig.config.schema import MAX_WORLD_SIZE, Config
from rig.errors import CannotStart, UsageError
from rig.launch import environment, plans, trial
from rig.launch.fork import client
from rig.launch.fork.jobs import Job
from rig.launch.joining import join
from rig.launch.outside import LaunchInfo
from rig.launch.supervisor import Process
from rig.rank.assignment import Assignment
from rig.report.model import Report
from rig.store.folder import RunFolder
from rig.store.records import Plan

# Paths may differ from node to node, so `workload` is not among them.
_SAME_EVERYWHERE = ("strategy", "world_size", "device", "backend", "dtype", "autocast", "steps", "seed", "parity")


def run(
    place: LaunchInfo,
    config: Config,
    instance: plans.Instance | None,
    argv: Sequence[str],
    announce: Callable[[Report], None],
) -> Report:
    config = _fitted(config, place)
    workload = instance.pickled if instance else config.workload
    gpus = config.world_size if config.strategy != "ddp" else place.gpus_needed
    problem: UsageError | CannotStart | None = None
    clearance = None
    try:
        clearance = trial.load(config, workload, argv, gpus)
    except (UsageError, CannotStart) as error:
        problem = error
    except (client.ServerLost, OSError) as error:  # the trial needs a temporary folder
        problem = CannotStart(str(error))

    def start(folder: RunFolder, plan: Plan, rank: int) -> Process:
        local_rank = place.gpu if plan.device == "cuda" else place.local_rank
        assignment = Assignment(
            config, workload, plan.device, folder, plan.run_id, plan.attempt, rank, local_rank, plan.nodes
        )
        variables = environment.gpus(plan.device) | environment.of_rank(
            plan.run_id, rank, place.ranks, local_rank, place.local_ranks, one_node=plan.nodes == 1
        )
        log = folder.rank(plan.attempt, rank).log
        job = Job.of("rig.rank.main:train", assignment, log=log, argv=argv, environment=variables)
        return client.server().start(job)

    def save_config(folder: RunFolder) -> None:
        folder.config.write_text(to_yaml(config), encoding="utf-8")

    own = plans.plan(config, instance, clearance)
    settled = config.values() | {"device": own.device}
    terms = "\n".join([own.name, *(f"{key}={settled[key]}" for key in _SAME_EVERYWHERE)])
    return join(
        place,
        config.out,
        own,
        start,
        announce=announce,
        on_claim=save_config,
        problem=problem,
        terms=terms,
        out_differs=config.out_is_timed,
    )


def _fitted(config: Config, place: LaunchInfo) -> Config:
    started = f"{place.launcher} started {place.ranks}"
    if config.hunt:
        raise UsageError(f"hunt=true starts ranks of its own. Run it without {place.launcher}.")
    if config.strategy != "ddp":
        if place.ranks > 1:
            raise UsageError(f"strategy={config.strategy} takes one process, and {started}. Start one, or use ddp.")
        return config
    if config.world_size == place.ranks:
        return config
    if place.ranks > MAX_WORLD_SIZE:
        raise UsageError(f"world_size is at most {MAX_WORLD_SIZE:,}, and {started} ranks.")
    if "world_size" in config.explicit:
        raise UsageError(f"world_size={config.world_size}, but {started} ranks. Drop world_size, or make them agree.")
    fitted = with_world_size(config, place.ranks)
    return replace(fitted, overrides=(*config.overrides, f"world_size={place.ranks}"))
