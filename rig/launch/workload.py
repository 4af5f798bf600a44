"""Runs a Workload. Its ranks are forked from the fork server."""

import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from rig.checks import registry
from rig.config.compose import to_yaml, with_world_size
from rig.config.schema import MAX_WORLD_SIZE, Config
from rig.config.settings import MAX_LOCAL_RANKS
from rig.errors import CannotStart, UsageError
from rig.launch import attempts, environment, interrupts, plans, progress, trial
from rig.launch.backend import Announce, Backend
from rig.launch.execute import execute
from rig.launch.fork import client
from rig.launch.fork.jobs import Job
from rig.launch.outside import LaunchInfo
from rig.launch.plans import Instance
from rig.rank.workload_spec import WorkloadSpec
from rig.report.model import Report
from rig.store.folder import RankFolder, RunFolder
from rig.store.run import StoredRun

# Paths may differ from node to node, so `workload` is not among them.
_SAME_EVERYWHERE = (
    "strategy",
    "world_size",
    "device",
    "backend",
    "dtype",
    "autocast",
    "steps",
    "seed",
    "parity",
    "light",
)


@dataclass(frozen=True)
class Caller:
    """The options of the program that starts a run."""

    progress: bool = False
    embedded: bool = False
    """For `rig.run`: the ranks see the program's command line, and an interrupt is raised once the report is stored."""
    announce: Announce = lambda report: None


def validate(config: Config) -> None:
    if environment.RANK_MARK in os.environ:
        raise UsageError(
            "rig.run was called inside a rank, as the workload's module was imported there. "
            'Put the call under `if __name__ == "__main__":`.'
        )
    registry.load(config.check).validate(config.expect, config.silence, config.promote, config.require)


def require_one_machine(config: Config) -> None:
    if config.world_size > MAX_LOCAL_RANKS:
        raise UsageError(f"world_size: one machine runs 1 to {MAX_LOCAL_RANKS}, not {config.world_size}.")


def save_config(config: Config, folder: RunFolder) -> None:
    folder.config.write_text(to_yaml(config), encoding="utf-8")


def run(config: Config, instance: Instance | None, caller: Caller, launch: LaunchInfo | None = None) -> Report:
    if launch is None:
        attempts.require_free(RunFolder.at(config.out, plans.name_of(config, instance)), plans.plan(config, instance))
    backend = _WorkloadBackend(_fitted(config, launch) if launch else config, instance, caller, launch)
    with interrupts.deferred(reraise=caller.embedded):
        return execute(backend)


class _WorkloadBackend(Backend):
    def __init__(self, config: Config, instance: Instance | None, caller: Caller, launch: LaunchInfo | None) -> None:
        self._config, self._workload = config, instance.pickled if instance else config.workload
        self._argv = sys.argv if caller.embedded else ["rig"]  # a module may parse the command line as it is imported
        gpus, result = launch.gpus_needed if launch and config.distributed else config.world_size, None
        try:
            result = trial.load(config, self._workload, self._argv, gpus)
        except (UsageError, CannotStart) as error:
            self.problem = error
        except OSError as error:  # the trial needs a temporary folder
            self.problem = CannotStart(str(error))
        plan = plans.plan(config, instance, result)
        super().__init__(plan, config.out, registry.load(config.check), launch, caller.announce)
        settings = config.values() | {"device": plan.device}
        self.shared_settings = "\n".join([plan.name, *(f"{key}={settings[key]}" for key in _SAME_EVERYWHERE)])
        self.out_differs, self.check_modules = config.out_is_timed, config.check
        self._cleanup = ExitStack()
        wanted = caller.progress and launch is None
        bar = progress.bar("step", config.steps, progress.LatestStep(self.folder), wanted=wanted)
        self._update_bar = self._cleanup.enter_context(bar)

    def on_claim(self, folder: RunFolder) -> None:
        save_config(self._config, folder)

    def start(self, run: StoredRun, rank: int, folder: RankFolder, spool: Path | None) -> client.Child:
        plan, launch = run.plan, self.launch
        if launch is None:
            self._cleanup.callback(run.folder.rendezvous(plan.attempt).unlink, missing_ok=True)
        local_rank = rank if launch is None else launch.gpu if plan.device == "cuda" else launch.local_rank
        spec = WorkloadSpec(
            folder=str(run.folder.path),
            run_id=plan.run_id,
            attempt=plan.attempt,
            rank=rank,
            ranks=plan.ranks,
            virtual_gpus=plan.world_size if plan.device == "virtual" else 0,
            on_gpus=plan.device == "cuda",
            light=plan.light,
            spool=None if spool is None else str(spool),
            config=self._config,
            workload=self._workload,
            local_rank=local_rank,
            nodes=plan.nodes,
        )
        local_ranks, one_node = launch.local_ranks if launch else plan.ranks, plan.nodes == 1
        variables = environment.of_rank(plan.run_id, rank, plan.ranks, local_rank, local_ranks, one_node=one_node)
        variables |= environment.gpus(plan.device)
        folder.path.mkdir(parents=True, exist_ok=True)
        job = Job.of("rig.rank.main:train", spec, log=folder.log, argv=self._argv, environment=variables)
        return client.server().start(job)

    def monitor(self) -> None:
        self._update_bar()

    def close(self) -> str:
        self._cleanup.close()
        return ""


def _fitted(config: Config, launch: LaunchInfo) -> Config:
    """The config with the world size of the outside launch."""
    started = f"{launch.launcher} started {launch.ranks}"
    if config.hunt:
        raise UsageError(f"hunt=true starts ranks of its own. Run it without {launch.launcher}.")
    if not config.distributed:
        if launch.ranks > 1:
            raise UsageError(f"strategy={config.strategy} takes one process, and {started}. Start one, or use ddp.")
        return config
    if config.world_size == launch.ranks:
        return config
    if launch.ranks > MAX_WORLD_SIZE:
        raise UsageError(f"world_size is at most {MAX_WORLD_SIZE:,}, and {started} ranks.")
    if "world_size" in config.explicit:
        raise UsageError(f"world_size={config.world_size}, but {started} ranks. Drop world_size, or make them agree.")
    fitted = with_world_size(config, launch.ranks)
    return replace(fitted, overrides=(*config.overrides, f"world_size={launch.ranks}"))
