"""`resume=STEP`: fresh objects load a checkpoint from before the step, and must then repeat the run's step.

Every rank does so, with its own wrapper, since a workload's `save` and `load` may need the other ranks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

from rig.hooks.adapters import CLAIMS
from rig.hooks.model_tensors import ModelTensors
from rig.hooks.observer import Observer
from rig.hooks.recorder import paused
from rig.replay.optimizer_replay import OptimizerReplay
from rig.replay.pieces import CannotJoin
from rig.replay.replay import NotApplicable
from rig.replay.resharding import Resharding
from rig.replay.restart import InitialWorkload, Restarter
from rig.replay.saved_state import lost_state
from rig.replay.tolerance import HALF, Tolerance, all_finite, compare, doubles
from rig.replay.trace import Listener, Trace
from rig.store.measurements import Difference, Lost, Resumed
from rig.training.randomness import GlobalState
from rig.training.setup import DTYPES, Setup, Training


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
        self._setup, self._run, self._recorder = setup, run, observer.recorder
        self._global_state, self._group, self._make_step = global_state, group, make_step

    @contextmanager
    def around(self, step: int, initial: InitialWorkload) -> Iterator[None]:
        """The body runs the step that the fresh objects then repeat."""
        state = self._global_state.read()
        try:
            with paused(), self._global_state.preserved(), TemporaryDirectory(prefix="rig-checkpoint-") as folder:
                restarter = Restarter(self._run, initial, self._group, self._recorder.phase)
                restarter.save(Path(folder))
                fresh = restarter.restarted(self._setup, Path(folder))
                before, compared = restarter.lost(self._run, fresh, self._setup.rank_info.rank)
        except (NotApplicable, CannotJoin) as reason:
            self._recorder.unchecked("step", "the resume", str(reason))
            yield
            return
        self._run.name_tensors(ModelTensors(CLAIMS).add(self._run.model))
        fresh.name_tensors(ModelTensors(CLAIMS).add(fresh.model))
        with Trace(self._run.trained).recording() as trace:
            yield
        self._recorder.phase("making the resumed step")
        with paused(), self._global_state.preserved():
            self._global_state.write(state)
            difference = self._compare_step(step, fresh, trace)
            after, _ = lost_state(self._run, fresh, self._setup.rank_info.rank)
        before = {key: each for key, each in before.items() if trace.accumulates or each.kind != "gradient"}
        self._recorder.emit(Resumed(compared=compared, lost=_lost(before, after, difference), difference=difference))
        del fresh
        if self._group is not None and (size := self._setup.config.resume_world_size) is not None:
            with paused(), self._global_state.preserved():
                Resharding(self._setup, self._run, initial, self._group, self._recorder).compare(size)

    def _compare_step(self, step: int, fresh: Training, run: Trace) -> Difference | None:
        """The update uses the run's gradient, since Adam would amplify rounding errors in the recomputed one."""
        config = self._setup.config
        updates = OptimizerReplay(run, config.tolerance, settings=False, fused=fresh.fused)
        same_tensors = fresh.trained.keys() == self._run.trained.keys()
        with Trace(fresh.trained, updates if same_tensors else Listener()).recording() as resumed:
            self._make_step(step, fresh)
        if missing := sorted(run.applied.keys() ^ resumed.applied.keys()):
            return Difference(tensor=missing[0], error=1.0, threshold=0.0, what="update")
        dtypes = (DTYPES[config.dtype], *(each.dtype for each in fresh.trained.values()))
        eps = max((torch.finfo(each).eps for each in dtypes if each in HALF), default=None)
        relative = config.tolerance if config.tolerance is not None else 4 * eps if eps else Tolerance.relative
        # A step that only accumulates has no update to compare.
        expected = doubles(run.applied or run.backward, run.applied.keys() or run.backward.keys())
        actual = doubles(resumed.applied or resumed.backward, expected)
        for name in actual:  # NaN exceeds no threshold
            if all_finite({name: expected[name]}) and not all_finite({name: actual[name]}):
                return Difference(tensor=name, error=1.0, threshold=relative)
        differences = compare(actual, expected, Tolerance.of(relative))
        differences += updates.compare(fresh, self._run) if same_tensors else []
        return next((each for each in differences if each.exceeds), None)


def _lost(before: dict[str, Lost], after: dict[str, Lost], difference: Difference | None) -> list[Lost]:
    """State that the step recomputes, such as a cache, counts only if nothing else explains a different step."""
    persistent = [each for key, each in before.items() if key in after and each.kind not in ("value", "gradient")]
    if persistent or difference is None:
        return persistent
    return [each for key, each in before.items() if key in after] or list(before.values())
