"""Records a loss term that is given to an autograd Function, when backward then reaches neither of the two.

That is how an auxiliary loss is attached to an activation, such as the load-balancing term of a mixture of experts.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rig.hooks import frames
from rig.hooks.models import Models
from rig.hooks.nodes import nearest_parameters
from rig.hooks.recorder import Recorder, around
from rig.patching import Function, Patches
from rig.store.events import Unattached

_WHAT = "loss terms in autograd Functions"
STEPS = 3


class UnattachedHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._calls: dict[str | None, Unattached] = {}  # since the last update, by their line
        self._reached: set[str | None] = set()

    def install(self, patches: Patches) -> None:
        around(patches, SimpleNamespace(apply=vars(torch.autograd.Function)["apply"].__func__), "apply", self._apply)

    def at_update(self, *_: Any) -> None:
        while self._calls:
            where, event = self._calls.popitem()
            if where not in self._reached:
                self._recorder.tell(event)

    def _apply(self, original: Function, function: type, /, *args: Any, **kwargs: Any) -> Any:
        result = original(function, *args, **kwargs)
        # Checkpointing repeats calls during backward, only for the values that they save.
        if self._recorder.step < STEPS and torch._C._current_graph_task_id() == -1:
            with self._recorder.observing(_WHAT, "gradient"):
                self._follow(function, args, result[0] if isinstance(result, tuple) and result else result)
        return result

    def _follow(self, function: type, args: tuple[Any, ...], result: object) -> None:
        """A Function that returns one number may only reduce a metric for the log."""
        if type(result) is not Tensor or result.grad_fn is None or result.numel() == 1:
            return
        terms = [each.grad_fn for each in args if type(each) is Tensor and not each.dim() and each.grad_fn is not None]
        if terms and (where := frames.caller()) not in self._reached:
            for node in (result.grad_fn, terms[0]):
                node.register_prehook(partial(self._reach, where))
            names = nearest_parameters(terms[0], {id(each): name for name, each in self._models.trainables().items()})
            self._calls.setdefault(
                where, Unattached(name=next(iter(names), None), function=function.__name__, where=where)
            )

    def _reach(self, where: str | None, _: object) -> None:
        self._reached.add(where)
