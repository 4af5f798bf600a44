"""Runs on every rank of a Workload: saves the state before each step, and has rank 0 compare the step afterwards."""

import gc
import time
import traceback
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rig import devices
from rig.hooks.observer import Observer
from rig.hooks.recorder import paused
from rig.replay import unsharded_fsdp, unsharded_torchrec
from rig.replay.deadline import Deadline, DeadlineExceeded
from rig.replay.pieces import CannotJoin
from rig.replay.rank_summary import RankSummary, SummaryChannel, gradient_digests
from rig.replay.replay import SMALL, NotApplicable, Replay
from rig.replay.sharded_step import JoinedStep, RankShards
from rig.replay.snapshot import Snapshot
from rig.replay.step_comparison import Explained, RecordedStep, StepComparison
from rig.replay.trace import Listener, Trace
from rig.replay.unsharded import UnshardedSnapshot
from rig.training.randomness import GlobalState
from rig.training.setup import Setup, Training
from rig.training.workload import Workload

_PHASE = "computing the references"


class ParityRunner(Listener):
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
        self._compares = setup.rank_info.rank == 0
        self._channel = SummaryChannel(group) if group is not None and setup.rank_info.ranks > 1 else None
        self._solo_group = None if group is None else dist.new_group([0], backend="gloo")
        heartbeat = partial(self._recorder.phase, _PHASE)
        self._deadline = Deadline(setup.config.timeout, heartbeat) if self._compares else None
        self._timed_out, self._explained = False, Explained()

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        self._summary = RankSummary(self._global_state.read())
        snapshot, trace = None, Trace({})
        with self._catching_failures(0.0):
            snapshot = None if self._timed_out else self._take_snapshot()
            copying = snapshot is not None or self._summary.shards is not None
            trace = Trace(self._training.trained, self, copying=copying)
        began = time.monotonic()
        with trace.recording():
            yield
        expected_seconds = (time.monotonic() - began) * self._setup.rank_info.world_size
        self._summary.losses = trace.losses
        after = None
        with self._catching_failures(0.0):
            after = self._record_shards(trace)
        summaries = self._gather_summaries()
        if summaries is not None and snapshot is not None:
            self._recorder.phase(_PHASE)
            with self._catching_failures(expected_seconds), self._global_state.preserved(), self._protecting_the_run():
                self._compare(step, snapshot, after, trace, summaries)
            large, snapshot.tensors, self._summary.shards = snapshot.nbytes > SMALL, [], None
            del after, summaries
            if large:
                gc.collect()  # a copy in a reference cycle would still be alive when the next one is made

    def after_backward(self, trace: Trace) -> None:
        if self._summary.shards is not None and self._training.fused:
            with self._catching_failures(0.0):
                self._summary.shards.settings.append(unsharded_torchrec.fused_settings(self._training.model))
        if self._channel and not trace.updates:
            self._summary.backward = gradient_digests(trace.trained, trace.trained)

    def before_update(self, trace: Trace, optimizer: Optimizer) -> None:
        self._summary.joined |= self._recorder.joining
        if self._channel:
            names = [name for name in trace.updates[-1].gradients if name not in self._summary.applied]
            self._summary.applied |= gradient_digests(trace.trained, names)

    def close(self) -> None:
        if self._deadline is not None:
            self._deadline.close()

    def _take_snapshot(self) -> Snapshot | None:
        """Every rank needs one for its summary. Only rank 0 keeps it."""
        training = self._training
        training.name_tensors(self._observer.models.model_tensors())
        snapshot = self._snapshot()
        if isinstance(snapshot, UnshardedSnapshot):
            if unsharded_fsdp.holds_gradients(training.model):
                raise NotApplicable("FSDP holds gradients of an earlier step that it has not reduced")
            self._summary.shards = RankShards(snapshot.pieces)
        if self._channel:
            self._summary.describe_start(training, snapshot)
        if not self._compares:
            return None
        states = (state for each in training.optimizers for state in getattr(each, "state", {}).values())
        of_optimizers = (value for state in states if isinstance(state, dict) for value in state.values())
        snapshot.copy_tensors({id(each) for each in (*training.trained.values(), *of_optimizers)})
        return snapshot

    def _snapshot(self) -> Snapshot:
        try:
            if self._setup.rank_info.shards:
                return UnshardedSnapshot(self._training, self._wrapping_hooks, self._setup.rank_info)
            return Snapshot(self._training, self._wrapping_hooks)
        except CannotJoin:
            raise
        except Exception as error:
            raise NotApplicable(f"the workload, the model or an optimizer cannot be copied: {error}") from None

    def _record_shards(self, trace: Trace) -> Snapshot | None:
        """Under a strategy that shards, add the rank's results to its summary, and return the state after the step."""
        if (shards := self._summary.shards) is None:
            return None
        shards.add_gradients(trace, self._training.trained)
        if isinstance(after := self._snapshot(), UnshardedSnapshot):
            shards.after = after.pieces
        return after

    def _gather_summaries(self) -> list[RankSummary] | None:
        if self._channel is None:
            return [self._summary]
        if not self._compares:
            self._channel.send(self._summary)
            return None
        # The other ranks are stuck in that reduction, and torch raises the reason in this rank's next step.
        if any(map(_reduction_is_unfinished, self._training.wrapped.modules())):
            self._recorder.unchecked("parity", "some steps", "DDP did not finish its reduction in them")
            self._channel.skipped += 1
            return None
        self._recorder.phase("waiting for the other ranks to end the step")
        return [self._summary, *self._channel.receive()]

    def _compare(
        self, step: int, snapshot: Snapshot, after: Snapshot | None, trace: Trace, summaries: list[RankSummary]
    ) -> None:
        setup, workload = self._setup, self._training.workload
        if any(summary.joined for summary in summaries):
            raise NotApplicable("under Join the ranks make different numbers of updates")
        if not trace.applied:
            self._recorder.unchecked("parity", "some steps", "no torch optimizer made an update in them")
            return
        if any(wrapper.process_group.size() != setup.rank_info.ranks for wrapper in snapshot.ddp_wrappers):
            raise NotApplicable("DDP runs on only some of the ranks")
        custom_step = type(workload).train_step is not Workload.train_step
        recorded = RecordedStep(self._training, snapshot, trace, summaries, workload.rank_local, custom_step)
        if isinstance(snapshot, UnshardedSnapshot):
            if not isinstance(after, UnshardedSnapshot):
                return  # the reason has been recorded
            self._join(recorded, snapshot, after)
        states = [summary.global_state for summary in summaries]
        replay = Replay(setup, step, snapshot, self._global_state, states, self._solo_group)
        StepComparison(setup.config, setup.rank_info, self._recorder, recorded, replay).compare(step, self._explained)

    def _join(self, recorded: RecordedStep, before: UnshardedSnapshot, after: UnshardedSnapshot) -> None:
        joined = JoinedStep([summary.shards for summary in recorded.summaries])
        joined.complete(recorded.trace, self._setup.rank_info.device)
        before.fill(joined.before)
        recorded.training = after.unsharded(joined.after)
        recorded.fused = joined.fused_updates(self._training.fused)
        recorded.mixed_precision = unsharded_fsdp.mixed_precision(self._training.model)

    @contextmanager
    def _protecting_the_run(self) -> Iterator[None]:
        """A copy can reach the run's own model and optimizers through a global. It must not train them."""

        def refuse_update(optimizer: Optimizer, *_: Any) -> None:
            if any(optimizer is own for own in self._training.optimizers):
                raise RuntimeError("it reaches the run's own optimizer through a global")

        def refuse_gradient(gradient: Any) -> None:
            raise RuntimeError("it reaches the run's own model through a global")

        with register_optimizer_step_pre_hook(refuse_update), ExitStack() as hooks:
            with devices.current.suspended():
                for tensor in self._training.trained.values():
                    if tensor.requires_grad:
                        hooks.enter_context(tensor.register_hook(refuse_gradient))
            yield

    @contextmanager
    def _catching_failures(self, expected_seconds: float) -> Iterator[None]:
        """A failure in a reference must not stop the training."""
        try:
            with paused(), self._deadline.limit(expected_seconds) if self._deadline else nullcontext():
                yield
        except (NotApplicable, CannotJoin) as reason:
            self._recorder.unchecked("parity", "the references", str(reason))
        except DeadlineExceeded:
            self._timed_out = True
            self._recorder.unchecked("parity", "the remaining steps", "a reference timed out")
        except Exception as error:
            traceback.print_exc()
            failure = f"a reference failed with {type(error).__name__}: {error}"
            self._recorder.unchecked("parity", "the references' results", failure, rig_failed=True)


def _reduction_is_unfinished(module: nn.Module) -> bool:
    """Whether this is a DDP whose latest backward pass missed a parameter."""
    try:
        if isinstance(module, DistributedDataParallel) and hasattr(module, "reducer"):
            module._check_reducer_finalized()
    except RuntimeError:
        return True
    return False
