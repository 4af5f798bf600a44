"""`torch.distributed.pipelining`: the stages that a rank runs, and their gradients as a schedule leaves them."""

import sys
import weakref
from functools import partial
from types import ModuleType
from typing import Any

from rig.hooks import frames
from rig.hooks.adapters.adapter import Adapter
from rig.hooks.collectives import ranks_in
from rig.hooks.model_tensors import ModelTensors, is_readable
from rig.hooks.recorder import around, paused
from rig.patching import Function, Patches
from rig.store.events import DividedAgain, ModelParallel, Staged

_PACKAGE = "torch.distributed.pipelining"
_WHAT = "the pipeline's stages"


class PipeliningAdapter(Adapter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # By schedule: the inventory that the names of its parameters are from, and those names.
        self._names: weakref.WeakKeyDictionary[Any, tuple[int, list[str]]] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        patches.after_import(_PACKAGE, partial(self._patch, patches))

    def _patch(self, patches: Patches, package: ModuleType) -> None:
        with self._recorder.observing(_WHAT, "step"):
            schedules, stage = sys.modules[f"{_PACKAGE}.schedules"], sys.modules[f"{_PACKAGE}.stage"]
            around(patches, schedules.PipelineScheduleSingle, "step", self._step)
            around(patches, schedules.PipelineScheduleMulti, "step", self._step)
            for name in {"_prepare_forward_infra", "_prepare_backward_infra"} & vars(stage.PipelineStage).keys():
                around(patches, stage.PipelineStage, name, _infer_shapes)

    def _step(self, original: Function, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A zero-bubble schedule adds to gradients without `backward`, and every schedule divides them afterwards."""
        if not schedule._has_backward:
            return original(schedule, *args, **kwargs)
        self._clock.training_continues()
        names: list[str] = []
        with self._recorder.observing(_WHAT, "step", "gradient", "reduction"):
            names = self._describe(schedule)
            for listener in self.before_gradients:
                listener(names)
            if schedule.scale_grads and schedule._n_microbatches > 1:
                self._find_accumulated(names, schedule._n_microbatches)
        result = original(schedule, *args, **kwargs)
        with self._recorder.observing(_WHAT, "step", "gradient", "reduction"):
            for listener in self.after_gradients:
                listener(names)
        return result

    def _describe(self, schedule: Any) -> list[str]:
        if self._names.get(schedule, (None,))[0] != self._models.inventories:
            stages = vars(schedule).get("_stages") or [schedule._stage]
            for stage in stages:
                self._models.adopt(stage.submod)
            self._models.journal(self._models.model_tensors())
            modules = {key for stage in stages for key in ModelTensors().add(stage.submod).modules}
            own = {id(each) for stage in stages for each in stage.submod.parameters()}  # a traced stage shares them
            parameters = self._models.parameters()
            names = [n for n, module in self._models.owners() if id(module) in modules or id(parameters.get(n)) in own]
            self._names[schedule] = self._models.inventories, names
            if len(ranks := ranks_in(stages[0].group)) > 1:
                self._recorder.emit(ModelParallel(how="pipeline", ranks=ranks))
            self._recorder.emit(Staged(stages=tuple(stage.stage_index for stage in stages), names=names))
        return self._names[schedule][1]

    def _find_accumulated(self, names: list[str], divisor: int) -> None:
        """The schedule ends by dividing `.grad`, with whatever an earlier call has left there."""
        meter, trainables = self._recorder.meter, self._models.trainables()
        for name in names if self._recorder.sampled else ():
            history = self._models.history[name]
            gradient = history.local_gradient(trainables[name]) if history.added_to and name in trainables else None
            if gradient is not None and is_readable(gradient) and gradient.numel():
                event = DividedAgain(name=name, divisor=divisor, where=frames.caller())
                peak = meter.measure_one("peak", gradient)
                self._recorder.emit(meter.derive(lambda peak, event: event if peak else None, peak, event))
                return


def _infer_shapes(original: Function, *args: Any, **kwargs: Any) -> Any:
    """torch runs each stage once on uninitialised values. That is no training."""
    with paused():
        return original(*args, **kwargs)
