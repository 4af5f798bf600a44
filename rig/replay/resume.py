"""`resume=STEP`: fresh objects load a checkpoint from before the step, and must make the step as the run does.

Every rank does so, with a wrapper of its own, since a workload's `save` and `load` may need the other ranks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist

from rig import virtual
from rig.hooks.model_tensors import ModelTensors
from rig.hooks.observer import Observer
from rig.hooks.recorder import paused
from rig.replay import distance, wrapper_stubs
from rig.replay.copies import Snapshot
from rig.replay.distance import HALF, Rule
from rig.replay.replay import NotApplicable, Pass
from rig.replay.saved_state import differing
from rig.replay.trace import Trace
from rig.replay.updates import UpdateReplay
from rig.store.measurements import Difference, Lost, Resumed
from rig.training import checkpoints, loading
from rig.training.randomness import GlobalState
from rig.training.setup import DTYPES, Setup, Training
from rig.training.workload import Workload


class Unused:
    """A workload as it was before it built anything, which is how a restarted job finds it."""

    def __init__(self, workload: Workload, target: dict[str, Any]) -> None:
        self._target, self._snapshot, self._problem = target, None, ""
        try:
            if not target:
                self._snapshot = Snapshot(workload)
                self._snapshot.keep(())
        except Exception as error:
            self._snapshot, self._problem = None, f"the workload cannot be copied: {error}"

    def take(self) -> Workload:
        if self._problem:
            raise NotApplicable(self._problem)
        if self._snapshot is None:
            return loading.load(self._target)
        workload: Workload = self._snapshot.open(wrapper_stubs.unwrapped, last=True)
        return workload


class Resume:
    def __init__(
        self,
        setup: Setup,
        run: Training,
        observer: Observer,
        global_state: GlobalState,
        group: dist.ProcessGroup | None,
        make_step: Callable[[int, Training], None],
    ) -> None:
        """`make_step` trains one step and advances the schedulers."""
        self._setup, self._run, self._observer, self._recorder = setup, run, observer, observer.recorder
        self._global_state, self._group, self._make_step = global_state, group, make_step

    @contextmanager
    def around(self, step: int, unused: Unused) -> Iterator[None]:
        """The run makes its own step inside."""
        state = self._global_state.read()
        try:
            with paused(), self._global_state.kept(), TemporaryDirectory(prefix="rig-checkpoint-") as folder:
                fresh = self._restarted(unused.take(), Path(folder))
                before, compared = differing(self._run, fresh, self._setup.rank_info.rank)
        except NotApplicable as reason:
            self._recorder.unchecked("step", "the resume", str(reason))
            yield
            return
        self._run.name_tensors(ModelTensors().add(self._run.model))
        fresh.name_tensors(ModelTensors().add(fresh.model))
        with Trace(dict(self._run.trained)).following() as trace:
            yield
        self._recorder.phase("making the resumed step")
        with paused(), self._global_state.kept():
            self._global_state.write(state)
            difference = self._repeat(step, fresh, trace)
            after, _ = differing(self._run, fresh, self._setup.rank_info.rank)
        before = {key: each for key, each in before.items() if trace.inherits or each.kind != "gradient"}
        self._recorder.emit(Resumed(compared=compared, lost=_lost(before, after, difference), difference=difference))

    def _restarted(self, workload: Workload, folder: Path) -> Training:
        setup, run = self._setup, self._run
        self._recorder.phase("saving the checkpoint")
        run.workload.save(run.model, run.optimizers, run.schedulers, folder)
        if self._group is not None:
            checkpoints.share(folder, self._group)
        self._recorder.phase("building a model to resume with")
        setup.prepare(workload)
        model = setup.model(workload)
        if not {id(each) for each in model.parameters()}.isdisjoint(map(id, run.model.parameters())):
            raise NotApplicable("`model()` returns the run's own parameters again")
        setup.initialise_lazy_layers(workload, model)
        setup.wrap(fresh := setup.optimizers(workload, model))
        self._recorder.phase("loading the checkpoint")
        workload.load(fresh.model, fresh.optimizers, fresh.schedulers, folder)
        return fresh

    def _repeat(self, step: int, fresh: Training, run: Trace) -> Difference | None:
        """The update is made from the run's gradient: Adam would amplify the rounding in the fresh one."""
        config = self._setup.config
        made, updates = Pass(fresh, Trace(dict(fresh.trained))), UpdateReplay(run, config.tolerance, settings=False)
        alike = fresh.trained.keys() == self._run.trained.keys()
        if alike:
            updates.steer(made)
        with made.trace.following():
            self._make_step(step, fresh)
        if missing := sorted(run.applied.keys() ^ made.trace.applied.keys()):
            return Difference(tensor=missing[0], error=1.0, threshold=0.0, what="update")
        dtypes = (DTYPES[config.dtype], *(each.dtype for each in fresh.trained.values()))
        eps = max((torch.finfo(each).eps for each in dtypes if each in HALF), default=None)
        share = config.tolerance if config.tolerance is not None else 4 * eps if eps else Rule.own
        with virtual.suspended():
            # A step that only accumulates has no update to compare.
            own, wanted = (
                distance.widened(trace.applied or trace.backward, run.applied or run.backward)
                for trace in (made.trace, run)
            )
            for name in own:  # no threshold is exceeded by NaN
                if distance.is_finite({name: wanted[name]}) and not distance.is_finite({name: own[name]}):
                    return Difference(tensor=name, error=1.0, threshold=share)
            differences = distance.compare(own, wanted, Rule(share, share / 10, least_row=None))
            differences += updates.compare(fresh, self._run) if alike else []
        return next((each for each in differences if each.exceeds), None)


def _lost(before: dict[str, Lost], after: dict[str, Lost], difference: Difference | None) -> list[Lost]:
    """What the step computes anew, such as a cache, is not lost, unless nothing else explains another step."""
    lasting = [each for key, each in before.items() if key in after and each.kind not in ("value", "gradient")]
    if lasting or difference is None:
        return lasting
    return [each for key, each in before.items() if key in after] or list(before.values())
