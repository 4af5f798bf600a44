"""Records an activation that reaches the loss only through a collective that autograd does not follow.

The result of such a collective is in no graph. That the loss uses it shows in the tensors that the loss's graph has
saved, which then hold values that came from other ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rig.hooks import frames
from rig.hooks.collectives import Call, Node, running_node
from rig.hooks.model_tensors import is_readable
from rig.hooks.models import Models
from rig.hooks.nodes import from_roots, moved_from, nearest_parameters, saved_constants
from rig.hooks.recorder import Recorder
from rig.hooks.unattached import STEPS
from rig.store.events import Unattached

_WHAT = "activations that are given to collectives"
_MOST_CALLS = 16  # before one backward pass
_SAMPLE, _FEWEST_MATCHES, _ABOVE_CHANCE = 256, 12, 8
_BLOCK = 1 << 22  # values
_LAST_BIT = 1 << 16  # of a bfloat16, in a float32
_KEY = "rig.gathered"  # of a node's metadata: the calls that were given its result


@dataclass(eq=False)
class _Given:
    event: Unattached
    reached: bool = False

    def reach(self, _: object) -> None:
        self.reached = True


class GatheredHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._calls: dict[_Given, tuple[list[Tensor], list[Tensor]]] = {}  # what each sent and got, until backward
        self._used: list[_Given] = []  # by a loss, since the last update

    def note(self, call: Call) -> None:
        if self._recorder.step >= STEPS or len(self._calls) >= _MOST_CALLS or running_node() is not None:
            return
        activations = [each.grad_fn for each in call.sent if each.grad_fn is not None]
        sources = moved_from(activations)  # the script may send a copy, and use the original
        if not sources or any(hasattr(each, "variable") for each in sources):
            return
        if all(map(_is_plain, (*call.sent, *call.tensors))):
            names = nearest_parameters(sources[0], {id(each): name for name, each in self._models.trainables().items()})
            event = Unattached(name=next(iter(names), None), function=call.kind, collective=True, where=frames.caller())
            given = _Given(event)
            self._calls[given] = [each.detach() for each in call.sent], [each.detach() for each in call.tensors]
            for node in sources:
                node.metadata.setdefault(_KEY, []).append(given)
                node.register_prehook(given.reach)

    def before_backward(self, roots: Sequence[object]) -> None:
        if not self._calls:
            return
        calls, self._calls = self._calls, {}
        with self._recorder.observing(_WHAT, "gradient"):
            nodes: list[Node] = from_roots(e.grad_fn for e in roots if isinstance(e, Tensor) and e.grad_fn is not None)
            in_graph = {given for node in nodes for given in node.metadata.get(_KEY, ())}
            if outside := [given for given in calls if given not in in_graph]:
                saved = {id(each): each for node in nodes for each in saved_constants(node) if _is_plain(each)}
                for given in outside:
                    values = _from_other_ranks(*calls[given])
                    if len(values) >= _FEWEST_MATCHES and any(_holds(each, values) for each in saved.values()):
                        self._used.append(given)
                        break

    def at_update(self, *_: Any) -> None:
        """A later backward pass may have been given the activation's gradient by hand."""
        while self._used:
            if not (given := self._used.pop()).reached:
                self._recorder.tell(given.event)


def _is_plain(tensor: Tensor) -> bool:
    return is_readable(tensor) and tensor.layout is torch.strided and tensor.is_floating_point()


def _from_other_ranks(sent: list[Tensor], got: list[Tensor]) -> Tensor:
    """A sample of the distinct values that the rank did not have before."""
    own, values = (torch.cat([each.flatten()[:_BLOCK].float() for each in side]).unique() for side in (sent, got))
    new: Tensor = values[~torch.isin(values, own, assume_unique=True) & values.isfinite()]
    return new[:: len(new) // _SAMPLE + 1]


def _holds(saved: Tensor, values: Tensor) -> bool:
    """A large tensor has many of the values by chance, and then about as many of their neighbours."""
    present = saved.flatten()[:_BLOCK].float().unique().to(values.device)
    neighbours = (values.contiguous().view(torch.int32) ^ _LAST_BIT).view(torch.float32)
    matches, by_chance = (int(torch.isin(each, present).sum()) for each in (values, neighbours))
    return matches >= max(_FEWEST_MATCHES, _ABOVE_CHANCE * by_chance)
