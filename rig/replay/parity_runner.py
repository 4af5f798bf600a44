"""Runs on every rank: saves the state before each step, and has the step compared afterwards."""

import gc
import sys
import time
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rig import virtual
from rig.hooks.observer import Observer
from rig.hooks.recorder import paused
from rig.replay.copies import Snapshot, left_reduction_open
from rig.replay.deadline import Deadline, TookTooLong
from rig.replay.rank_summary import Post, RankSummary, gradient_prints
from rig.replay.replay import SMALL, NotApplicable, Replay
from rig.replay.step_comparison import Evidence, StepComparison
from rig.replay.trace import Trace, Update
from rig.training.randomness import GlobalState
from rig.training.setup import Setup, Training

_WORKING = "computing the references"


class ParityRunner:
    def __init__(
        self,
        setup: Setup,
        training: Training,
        observer: Observer,
        global_state: GlobalState,
        group: dist.ProcessGroup | None,
        wrapping_hooks: Collection[int],
    ) -> None:
        """`wrapping_hooks` are the gradient hooks that `wrap` added. They are under test, so references lack them."""
        self._setup, self._training, self._observer, self._recorder = setup, training, observer, observer.recorder
        self._global_state, self._wrapping_hooks = global_state, wrapping_hooks
        self._judges, self._several = setup.rank_info.rank == 0, setup.rank_info.ranks > 1
        self._post = Post(group) if group is not None and self._several else None
        self._alone = None if group is None else dist.new_group([0], backend="gloo")
        self._deadline = (
            Deadline(setup.config.timeout, lambda: self._recorder.phase(_WORKING)) if self._judges else None
        )
        self._given_up = False

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        told, trace = RankSummary(self._global_state.read()), Trace({})
        snapshot: Snapshot | None = None
        with self._guarded(0.0):
            snapshot = self._before(told)
            trace = self._trace(told)
        began = time.monotonic()
        with trace.following():
            yield
        took, told.losses = time.monotonic() - began, trace.losses
        rank_summaries = self._gather(told)
        if rank_summaries is not None and snapshot is not None:
            self._recorder.phase(_WORKING)
            with self._guarded(took * self._setup.rank_info.world_size), self._global_state.kept(), self._shielded():
                self._judge(step, Evidence(self._training, snapshot, trace, rank_summaries))
            large, snapshot.tensors = snapshot.nbytes > SMALL, []
            if large:
                gc.collect()  # a copy in a reference cycle would still be there when the next one is made

    def close(self) -> None:
        if self._deadline is not None:
            self._deadline.close()

    def _before(self, told: RankSummary) -> Snapshot | None:
        if self._given_up:
            return None
        training = self._training
        training.name_tensors(self._observer.models.model_tensors())
        try:
            snapshot = Snapshot(training, self._wrapping_hooks)
        except Exception as error:
            raise NotApplicable(f"the workload, the model or an optimizer cannot be copied: {error}") from None
        if self._several:
            told.describe_start(training, snapshot)
        if not self._judges:
            return None
        states = (state for each in training.optimizers for state in getattr(each, "state", {}).values())
        changing = [
            *training.trained.values(),
            *(value for state in states if isinstance(state, dict) for value in state.values()),
        ]
        snapshot.keep({id(each) for each in changing})
        return snapshot

    def _trace(self, told: RankSummary) -> Trace:
        trained = self._training.trained
        trace = Trace(trained, copying=self._judges and not self._given_up)

        def after_backward() -> None:
            if self._several and not trace.updates:
                told.backward = gradient_prints(trained, list(trained))

        def before_update(optimizer: Optimizer, update: Update) -> None:
            told.joined |= self._recorder.joining
            if self._several:
                told.applied |= gradient_prints(
                    trained, [name for name in update.gradients if name not in told.applied]
                )

        trace.on_backward, trace.on_update = after_backward, before_update
        return trace

    def _gather(self, told: RankSummary) -> list[RankSummary] | None:
        if self._post is None:
            return [told]
        if not self._judges:
            self._post.send(told)
            return None
        # The other ranks are stuck in that reduction, and torch will say why as this rank goes on.
        if any(map(left_reduction_open, self._training.wrapped.modules())):
            self._recorder.unchecked("parity", "some steps", "DDP did not finish its reduction in them")
            self._post.skip()
            return None
        self._recorder.phase("waiting for the other ranks to end the step")
        return [told, *self._post.receive()]

    def _judge(self, step: int, evidence: Evidence) -> None:
        if any(told.joined for told in evidence.rank_summaries):
            raise NotApplicable("under Join the ranks make different numbers of updates")
        if not evidence.trace.applied:
            self._recorder.unchecked("parity", "some steps", "no optimizer of torch's made an update in them")
            return
        for wrapper in evidence.snapshot.wrappers:
            if (
                isinstance(wrapper, DistributedDataParallel)
                and wrapper.process_group.size() != self._setup.rank_info.ranks
            ):
                raise NotApplicable("DDP runs on a part of the ranks")
        states = [told.global_state for told in evidence.rank_summaries]
        replay = Replay(self._setup, step, evidence.snapshot, self._global_state, states, self._alone)
        StepComparison(self._setup, self._recorder, evidence, replay).hold()

    @contextmanager
    def _shielded(self) -> Iterator[None]:
        """A copy can reach the run's own model and optimizers through a global. It must not train them."""
        training = self._training

        def refuse(optimizer: Optimizer, *_: Any) -> None:
            if any(optimizer is own for own in training.optimizers):
                raise RuntimeError("it reaches the run's own optimizer through a global")

        def stop(gradient: Any) -> None:
            raise RuntimeError("it reaches the run's own model through a global")

        with virtual.suspended():
            handles = [each.register_hook(stop) for each in training.trained.values() if each.requires_grad]
        handles.append(register_optimizer_step_pre_hook(refuse))
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    @contextmanager
    def _guarded(self, expected: float) -> Iterator[None]:
        """Nothing that goes wrong in a reference reaches the training."""
        try:
            with paused(), self._deadline.lasting(expected) if self._deadline else nullcontext():
                yield
        except NotApplicable as reason:
            self._recorder.unchecked("parity", "the references", str(reason))
        except TookTooLong:
            self._given_up = True
            self._recorder.unchecked("parity", "the remaining steps", "a reference did not end")
        except Exception as error:
            traceback.print_exc(file=sys.stderr)
            failure = f"a reference failed with {type(error).__name__}: {error}"
            self._recorder.unchecked("parity", "the references' results", failure, rig_failed=True)
