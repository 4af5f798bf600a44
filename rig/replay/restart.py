"""What a restarted job does: it builds new objects, and loads a checkpoint into them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rig import devices
from rig.replay import wrapper_stubs
from rig.replay.replay import NotApplicable
from rig.replay.saved_state import lost_state, statistics
from rig.replay.snapshot import Snapshot
from rig.store.measurements import Lost
from rig.training import checkpoints, loading
from rig.training.setup import Setup, Training
from rig.training.strategies import running_as
from rig.training.workload import Workload


class InitialWorkload:
    """The workload before it has built anything, which is the state that a restarted job begins with."""

    def __init__(self, workload: Workload, target: dict[str, Any]) -> None:
        self._target, self._snapshot, self._problem = target, None, ""
        try:
            if not target:
                self._snapshot = Snapshot(workload)
                self._snapshot.copy_tensors(())
        except Exception as error:
            self._snapshot, self._problem = None, f"the workload cannot be copied: {error}"

    def copy(self) -> Workload:
        if self._problem:
            raise NotApplicable(self._problem)
        if self._snapshot is None:
            return loading.load(self._target)
        workload: Workload = self._snapshot.restore(wrapper_stubs.unwrapped)
        return workload


class Restarter:
    def __init__(
        self, run: Training, initial: InitialWorkload, group: dist.ProcessGroup | None, phase: Callable[[str], None]
    ) -> None:
        """Every rank of `group` must build one."""
        self._run, self._initial, self._group, self._phase = run, initial, group, phase
        gathered: list[Any] = [statistics(run)]
        if group is not None:
            gathered *= group.size()
            with devices.current.suspended():
                dist.all_gather_object(gathered, gathered[0], group)
        self._statistics = set().union(*gathered)

    def save(self, folder: Path) -> None:
        """Afterwards, each rank's folder has the files of all."""
        self._phase("saving the checkpoint")
        run = self._run
        run.workload.save(run.model, run.optimizers, run.schedulers, folder)
        if self._group is not None:
            checkpoints.share(folder, self._group)

    def restarted(self, setup: Setup, folder: Path) -> Training:
        workload = self._initial.copy()
        self._phase("building a model to resume with")
        with running_as(setup.rank_info):
            setup.prepare(workload)
            model = setup.model(workload)
            if not {id(each) for each in model.parameters()}.isdisjoint(map(id, self._run.model.parameters())):
                raise NotApplicable("`model()` returns the run's own parameters again")
            setup.initialise_lazy_layers(workload, model)
            fresh = Training(workload, model, model)
            for _, stage in setup.stages():
                stage(fresh)
        self._phase("loading the checkpoint")
        workload.load(fresh.model, fresh.optimizers, fresh.schedulers, folder)
        return fresh

    def lost(self, run: Training, fresh: Training, rank: int) -> tuple[dict[str, Lost], int]:
        """`lost_state`. A distributed checkpoint keeps the running estimates of any one rank."""
        lost, compared = lost_state(run, fresh, rank)
        restored = {name for name, _ in statistics(fresh) & self._statistics}
        return {key: each for key, each in lost.items() if each.name not in restored}, compared
