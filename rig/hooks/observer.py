"""Builds and installs all the hooks, for the rig's loop or any other training code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rig.hooks import errors
from rig.hooks.adapters import ADAPTERS, CLAIMS
from rig.hooks.backward import BackwardHooks
from rig.hooks.caught import CaughtHooks
from rig.hooks.checkpoints import CheckpointHooks
from rig.hooks.clock import Clock, Limit
from rig.hooks.dropped import DroppedHooks
from rig.hooks.empty import EmptyHooks
from rig.hooks.final_weights import FinalWeights
from rig.hooks.forward import ForwardHooks
from rig.hooks.free_rows import FreeRowHooks
from rig.hooks.gathered import GatheredHooks
from rig.hooks.graphs import GraphHooks
from rig.hooks.inputs import InputHooks
from rig.hooks.loaders import LoaderHooks
from rig.hooks.manual_updates import ManualUpdates
from rig.hooks.masks import MaskHooks
from rig.hooks.masters import MasterHooks
from rig.hooks.meter import Meter
from rig.hooks.models import Models
from rig.hooks.optimizers import OptimizerHooks
from rig.hooks.probes import probe_dataset
from rig.hooks.recorder import Recorder
from rig.hooks.reductions import ReductionHooks
from rig.hooks.relayed import RelayedHooks
from rig.hooks.restores import RestoreHooks
from rig.hooks.saves import SaveHooks
from rig.hooks.scaling import ScalingHooks
from rig.hooks.schedules import ScheduleHooks
from rig.hooks.sparsified import SparsifiedHooks
from rig.hooks.tensors import TensorHooks
from rig.hooks.ties import TieHooks
from rig.hooks.unattached import UnattachedHooks
from rig.hooks.updates import UpdateReader
from rig.patching import Patches
from rig.sparse.layouts import layout_name
from rig.store.events import Crashed, Event, Finished


class Observer:
    def __init__(
        self,
        write: Callable[[Event], None],
        meter: Meter | None = None,
        *,
        in_script: bool = False,
        every: int = 1,
        light: bool = False,
        limit: Limit | None = None,
        probes: bool = False,
    ) -> None:
        """`in_script` is for code that is not the rig's loop: the hooks then count the steps themselves.

        `probes`: also read the script's vocabularies, autograd Functions and what it sends, and at the end its dataset.
        """
        self.recorder = recorder = Recorder(write, meter or Meter(), every, light)
        self.models = models = Models(recorder, CLAIMS)
        self._clock = clock = Clock(recorder, running=in_script, limit=limit)
        adapters = [adapter(recorder, models, clock) for adapter in ADAPTERS]
        self._loaders = loaders = LoaderHooks(recorder, keeps_dataset=probes)
        inputs, reductions = InputHooks(recorder, models, loaders, probes), ReductionHooks(recorder, models, adapters)
        self._finals = finals = FinalWeights(recorder, models, in_script)
        reader = UpdateReader(recorder, models, reductions, finals)
        self._optimizers = optimizers = OptimizerHooks(recorder, models, clock, reader)
        self._caught, scaling = CaughtHooks(recorder), ScalingHooks(recorder, models, optimizers)
        self._manual = manual = ManualUpdates(recorder, models, clock, optimizers, reductions, finals)
        forward = ForwardHooks(recorder, models, clock, inputs, manual, adapters)
        dropped, masks = DroppedHooks(recorder, models), MaskHooks(recorder, models)
        optimizers.on_update += [dropped.at_update, masks.at_update, (ties := TieHooks(recorder, models)).at_update]
        schedules, empty = ScheduleHooks(recorder), EmptyHooks(recorder, models, forward.on_training)
        optimizers.on_update += [
            schedules.at_update,
            empty.at_update,
            FreeRowHooks(recorder, models).at_update,
            (sparsified := SparsifiedHooks(recorder, models)).at_update,
            (masters := MasterHooks(recorder, models)).at_update,
        ]
        manual.on_update.append(dropped.at_update)
        scaling.on_unscale.append(dropped.before_rescaling)
        scaling.on_overflow.append(dropped.at_overflow)
        self._backward = BackwardHooks(
            recorder,
            models,
            clock,
            forward,
            inputs,
            reductions,
            optimizers,
            scaling,
            self._caught,
            manual,
            dropped,
            masks,
        )
        for adapter in adapters:
            adapter.before_gradients.append(self._backward.note_leftovers)
            adapter.after_gradients.append(reductions.read_again)
            adapter.before_broadcast.append(empty.forget_written)
            adapter.after_broadcast.append(empty.accept_versions)
        self._hooks: list[Any] = [models, forward, self._backward, *adapters, inputs, self._caught, optimizers, scaling]
        self._hooks += [TensorHooks(recorder, models, sparsified.built), sparsified, GraphHooks(recorder, clock)]
        self._hooks += [
            restores := RestoreHooks(recorder, models, optimizers),
            CheckpointHooks(recorder, restores),
            loaders,
            ties,
            schedules,
            empty,
            SaveHooks(recorder, models),
        ]
        if probes:
            self._hooks.append(unattached := UnattachedHooks(recorder, models))
            optimizers.on_update += [unattached.at_update, (gathered := GatheredHooks(recorder, models)).at_update]
            self._backward.on_backward += [
                gathered.before_backward,
                (relayed := RelayedHooks(recorder)).before_backward,
            ]
            for adapter in adapters:
                adapter.after_collective += [gathered.note, relayed.note]
        restores.before_load += [manual.before_load, finals.before_load, masters.before_load]

    @contextmanager
    def installed(self) -> Iterator[None]:
        with Patches() as patches:
            patches.callback(self._finals.release)
            for hooks in self._hooks:
                hooks.install(patches)
            yield

    def restart(self) -> None:
        """Forget all that was recorded, in a process that has become another rank."""
        self.recorder.restart()
        self.models.restart()
        self._clock.restart()
        self._loaders.restart()

    def journal_final(self) -> None:
        """Read every weight in full."""
        self.recorder.phase("the final check")
        self._manual.look()
        self._loaders.finish()
        self._finals.journal(self._optimizers.optimizers())
        if self._loaders.source is not None:
            probe_dataset(self.recorder, *self._loaders.source)

    def journal_finish(self, stopped: bool = False) -> None:
        """The script may have made no CUDA call since a kernel failed, or have caught the error."""
        self.recorder.flush()
        if (failure := self.recorder.device_failure) is None:
            self._caught.journal()
            self.recorder.tell(Finished(stopped=stopped))
        else:
            self.recorder.tell(Crashed(errors=[errors.outline(failure)]))

    def journal_crash(self, error: BaseException) -> None:
        self.recorder.note_device_failure(error)
        self.recorder.flush()
        replicas, splits = errors.attached(error)
        crash = Crashed(errors=replicas or [errors.outline(error)], splits=splits, in_join=self.recorder.joining)
        with self.recorder.observing("the tensors at the crash", "run"):
            model_tensors = self.models.model_tensors()
            self.models.journal(model_tensors)
            crash.errors = replicas or [errors.describe(error, model_tensors)]
            crash.ungraded = self._backward.ungraded
            for named in model_tensors:
                if named.trainable and named.tensor.grad is not None:
                    crash.gradients[named.name] = layout_name(named.tensor.grad)
                sparse = named.trainable and named.table is not None and named.table.sparse
                if sparse and id(named.table) not in self.models.tables_called:
                    crash.unused_tables.append(named.name)
        self.recorder.tell(crash)
