"""Tells the parameters that a script has sharded by hand from its copies, by where its collectives lie in the graph.

The walk goes back from the loss, which is in no region. An all-to-all changes sides. A sum of the ranks' activations
enters a tensor-parallel region, and a sum of their gradients leaves it. A parameter is a shard if every path to it ends
in a region. It needs no recorder: give `Regions.note` to `Collectives`, and surround each backward pass with `enter`
and `leave`.
"""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import torch
from msgspec import Struct, structs
from torch import Tensor

from rig.hooks import frames
from rig.hooks.collectives import Call, Kind, Node, Ranks, running_node
from rig.hooks.nodes import from_roots, inputs_of, leaf_behind, nearest_parameters

_MARKS = "rig.collectives"  # keys of a node's metadata
RECOMPUTES = "rig.recomputes"
_FIRST_WALKS = 2
_FOR_LOGGING = ("all_reduce", "send", "receive")  # with one value
_TRANSPOSES: dict[Kind, Kind] = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}

How = Literal["all-to-all", "tensor"]


class Region(Struct, frozen=True):
    doubtful: bool = False
    """Data-parallel code can have the same graph, as when it gathers negatives."""
    summed: bool = False
    """It ends in an all-reduce whose backward pass is the identity."""
    layers: int = 0
    """The matrices between here and the region's end."""
    gathered: bool = False
    """It ends in an all-gather, or in no sum that the graph shows."""
    again: bool = False
    """That all-gather sums its gradient. An earlier one of the kind then ends another region, and begins none."""
    closed: bool = False
    """For a parameter: the group sums the gradient of its layer's input, so the region begins before it."""
    deep: bool = False
    """For a parameter: it comes before the region's layers, and nothing closes the region. It may be a copy."""


Inside = dict[tuple[How, Ranks], Region]


class _Marks(Struct):
    """One node's collectives in one group."""

    forward: set[Kind] = set()
    backward: set[Kind] = set()
    sizes: set[int] = set()  # of what its forward pass all-reduced
    peers: set[int] = set()
    since: int = 0


class Regions:
    def __init__(self, parameters: Callable[[], Mapping[str, Tensor]]) -> None:
        self.found: dict[str, Inside] = {}
        """By name, for each parameter that a walk has reached. It is empty for a copy."""
        self.compiled: set[str] = set()
        """Those in or before a compiled graph, whose collectives cannot be seen."""
        self.after_gather: set[str] = set()
        """Those that get the samples of all ranks, as the classes of a sharded softmax do."""
        self.neighbours: set[int] = set()
        """The adjacent stages of a pipeline."""
        self.in_graph = False
        """Whether any collective has belonged to a node."""
        self.walks = 0
        self.follows_all = False
        """Whether to walk again for each parameter that gets its first gradient, even with no collective in sight."""
        self._names: dict[int, str] = {}  # by id, as of the last walk
        self._parameters, self._due = parameters, _FIRST_WALKS
        self._known: set[tuple[object, ...]] = set()
        self._reached: set[str] = set()
        self._passes: list[list[Node]] = []  # the roots of each backward pass under way, outermost first
        self._starts: list[Inside] = []
        self._of_class: weakref.WeakKeyDictionary[type, dict[Ranks, _Marks]] = weakref.WeakKeyDictionary()
        self._peers: set[int] = set()  # of sends and receives outside the graph
        self._exchanged: Ranks | None = None  # the group of an all-to-all outside the graph, since the last loss
        self._continues = False
        self._detached: dict[Ranks, set[torch.Size]] = {}  # what a forward pass all-reduced outside the graph

    def note(self, call: Call) -> None:
        if not call.tensors[0].is_floating_point() or (call.kind in _FOR_LOGGING and call.tensors[0].numel() < 2):
            return
        if call.node is not None:
            self._mark(call, call.node.metadata.setdefault(_MARKS, {}))
        elif call.function is not None:
            self._mark(call, self._of_class.setdefault(call.function._backward_cls, {}))
        elif call.kind in ("send", "receive") and call.peer is not None:
            self._peers.add(call.peer)
            self._walk_if_new(call.peer)
        elif call.kind == "all_to_all":
            self._exchanged = call.ranks
            self._walk_if_new(call.ranks)
        elif call.kind == "all_reduce" and self._due and call.tensors[0].dim() > 1 and frames.is_inside_module():
            self._detached.setdefault(call.ranks, set()).add(call.tensors[0].shape)

    def _mark(self, call: Call, by_group: dict[Ranks, _Marks]) -> None:
        marks, self.in_graph = by_group.setdefault(call.ranks, _Marks()), True
        self._walk_if_new(call.kind, call.ranks, call.backward)
        (marks.backward if call.backward else marks.forward).add(call.kind)
        marks.since = max(marks.since, call.since)
        if call.functional and call.tensors[0].grad_fn is not None:  # torch's backward pass calls no Python function
            marks.backward.add(_TRANSPOSES.get(call.kind, call.kind))
        if not call.backward and call.kind == "all_reduce":
            marks.sizes.update(each.numel() for each in call.tensors)
        if not call.backward and call.kind in ("send", "receive") and call.peer is not None:
            marks.peers.add(call.peer)

    def enter(self, roots: Sequence[object]) -> None:
        """A backward pass begins. One inside another is a checkpoint's, and begins in the regions of its node."""
        tensors = [each for each in roots if isinstance(each, Tensor) and each.grad_fn is not None]
        start: Inside = {}
        if not self._passes:
            self._continues = any(each.numel() > 1 for each in tensors)  # from a gradient that was computed elsewhere
            if not self._continues:
                self._exchanged = None
            elif self._exchanged:
                start = {("all-to-all", self._exchanged): Region()}
        elif (outer := running_node()) is not None:
            outer.metadata[RECOMPUTES] = True
            if self._due:
                start = self._walk(self._passes[-1], self._starts[-1], outer)
        self._passes.append([each.grad_fn for each in tensors])
        self._starts.append(start)

    def leave(self, completed: bool = True) -> None:
        """Only now are the collectives of the backward pass known."""
        roots, start = self._passes.pop(), self._starts.pop()
        if completed and (self.in_graph or self.follows_all) and not self._passes:
            reached = {name for name, each in self._parameters().items() if each.grad is not None}
            if not reached <= self._reached:
                self._reached, self._due = self._reached | reached, _FIRST_WALKS
        if completed and self._due:
            self._walk(roots, start)
            self._due -= not self._passes

    def forget(self) -> None:
        """The models have changed, and a new one may have the names of an old one."""
        kept = {name for name, each in self._parameters().items() if self._names.get(id(each)) == name}
        self.found = {name: each for name, each in self.found.items() if name in kept}
        self._reached &= kept

    def parameters_before(self, node: Node) -> list[str]:
        """The nearest parameters that a node depends on."""
        self._names = self._names or self._current_names()
        return nearest_parameters(node, self._names)

    def _current_names(self) -> dict[int, str]:
        return {id(each): name for name, each in self._parameters().items()}

    def _walk_if_new(self, *key: object) -> None:
        if key not in self._known:
            self._known.add(key)
            self._due = _FIRST_WALKS

    def _marks(self, node: Node) -> dict[Ranks, _Marks]:
        if not self.in_graph or RECOMPUTES in node.metadata:
            return {}
        marks: dict[Ranks, _Marks] = dict(node.metadata.get(_MARKS, {}))
        for ranks, shared in self._of_class.get(type(node), {}).items():
            marks[ranks] = structs.replace(shared, backward=marks.get(ranks, _Marks()).backward)
        return marks

    def _walk(self, roots: list[Node], start: Inside, until: Node = None) -> Inside:
        """Classify the parameters that the roots depend on, or else return the regions that `until` is in."""
        names = self._names = self._current_names()
        self.walks += 1
        order = from_roots(roots)
        marks = {node: self._marks(node) for node in order}
        for node in order:  # a collective in place, as for logging, is off the paths that had used the tensor before
            for each in (each for each in inputs_of(node) if marks[each]):
                marks[each] = {ranks: own for ranks, own in marks[each].items() if own.since <= node._sequence_nr()}
        closed: dict[Node, set[Ranks]] = {}  # the groups that sum gradients at or before a node
        for node in reversed(order):
            own = {ranks for ranks, each in marks[node].items() if _sums_gradient(each)}
            closed[node] = own.union(*(closed[each] for each in inputs_of(node)))
        if until is None and any(closed.values()):
            self.after_gather |= {names[each] for each in _only_after(order, closed, marks) if each in names}
        states, compiled, continues = dict.fromkeys(roots, start), set(), self._continues
        for node in (each for each in order if each in states):
            if node is until:
                return states[node]
            if hasattr(node, "variable"):
                continues |= not isinstance(node.variable, torch.nn.Parameter) and not self._passes
                continue
            if type(node).__name__ == "CompiledFunctionBackward":
                compiled.add(node)
            weights = {each: leaf for each in inputs_of(node) if id(leaf := leaf_behind(each)) in names}
            at_weights, before = _through(node, marks[node], self._through_detached(node, states[node]))
            for leaf in weights.values() if until is None else ():
                self._classify(names[id(leaf)], at_weights, closed[node])
                self.compiled.update([names[id(leaf)]] * (node in compiled))
            if any(leaf is not None and leaf.dim() > 1 for leaf in weights.values()):
                before = {key: structs.replace(each, layers=each.layers + 1) for key, each in before.items()}
            for each in (each for each in inputs_of(node) if each not in weights):
                states[each] = _common(states[each], before) if each in states else before
                compiled.update([each] * (node in compiled))
            for each in marks[node].values():
                self.neighbours |= set() if {"send", "receive"} <= each.forward else each.peers
        if continues:
            self.neighbours |= self._peers
        return {}

    def _through_detached(self, node: Node, after: Inside) -> Inside:
        """An all-reduce of `y.data` belongs to no node, so any node with a result of its shape may end a region."""
        for ranks, shapes in self._detached.items():
            if any(torch.Size(each.shape) in shapes for each in node._input_metadata):
                after = after | {("tensor", ranks): after.get(("tensor", ranks), Region(doubtful=True, gathered=True))}
        return after

    def _classify(self, name: str, regions: Inside, closed: set[Ranks]) -> None:
        """Before a sum there is a row and a column layer, and before a gather only a column layer."""
        own = dict(regions)
        for key, each in regions.items():
            if key[0] == "tensor" and key[1] in closed:
                own[key] = structs.replace(each, closed=True, doubtful=False)
            elif key[0] == "tensor":
                own[key] = structs.replace(each, deep=each.layers > (not each.gathered))
        self.found[name] = _common(self.found[name], own) if name in self.found else own


def _only_after(order: list[Node], closed: Mapping[Node, set[Ranks]], marks: Mapping[Node, object]) -> set[int]:
    """The ids of the leaves that meet the result of a collective, and that no collective depends on."""
    meeting, before = {node for node in order if closed[node]}, set[Node]()
    for node in order:
        before.update(inputs_of(node) if marks[node] or node in before else ())
        meeting.update(inputs_of(node) if node in meeting else ())
    return {id(node.variable) for node in meeting - before if hasattr(node, "variable")}


def sends_gradient(node: Node, ranks: Ranks) -> bool:
    """Whether the node's backward pass has issued a collective in this group."""
    return bool(node.metadata.get(_MARKS, {}).get(ranks, _Marks()).backward) or RECOMPUTES in node.metadata


def _sums_gradient(marks: _Marks) -> bool:
    return bool(marks.backward) if marks.forward == {"all_gather"} else "all_reduce" in marks.backward - marks.forward


def _through(node: Node, by_group: dict[Ranks, _Marks], after: Inside) -> tuple[Inside, Inside]:
    """The regions of a node's weights, and of its other inputs. Megatron's linear layers hold their own collectives."""
    if not by_group:
        return after, after
    weights, before = dict(after), dict(after)
    for ranks, marks in by_group.items():
        forward, backward = marks.forward, marks.backward
        if "all_to_all" in forward or {"send", "receive"} <= forward:
            key: tuple[How, Ranks] = "all-to-all", ranks
            weights[key] = after.get(key, Region(doubtful="all_to_all" not in forward))
            if before.pop(key, None) is None:
                before[key] = weights[key]
            continue
        key = "tensor", ranks
        whole = not marks.sizes.isdisjoint(math.prod(each.shape) for each in node._input_metadata)
        sliced = forward == {"all_reduce"} and backward == {"all_gather"} and not whole  # a reduce-scatter by hand
        if "reduce_scatter" in forward or sliced or (whole and not backward):
            weights[key] = before[key] = Region(summed=whole)
            if "all_gather" in forward:
                del before[key]
        elif (whole and len(inputs_of(node)) == 1) or (
            forward & {"all_reduce", "all_gather", "to_one"} and not backward
        ):
            weights[key] = before[key] = after.get(key, Region(doubtful=True, gathered=not whole))
        elif forward == {"all_gather"} and len(inputs_of(node)) == 1 and (key not in after or after[key].again):
            weights[key] = before[key] = Region(doubtful=True, gathered=True, again=True)
        elif whole:  # a whole block in one Function
            weights[key] = Region(doubtful=True)
        elif "all_reduce" not in forward and (
            "all_gather" in forward or backward & {"all_reduce", "all_gather", "reduce_scatter"}
        ):
            before.pop(key, None)
            hooked = not isinstance(node, torch.autograd.function.BackwardCFunction)  # on the node's result
            if hooked or (len(inputs_of(node)) == 1 and not forward):  # or it sums the gradient of its only input
                weights.pop(key, None)
            else:
                weights.setdefault(key, Region(doubtful=True))
    return weights, before


def _common(one: Inside, other: Inside) -> Inside:
    if one is other:
        return one
    return {key: _joined(one[key], other[key]) for key in one.keys() & other.keys()}


def _joined(one: Region, other: Region) -> Region:
    return Region(
        doubtful=one.doubtful and other.doubtful,
        summed=one.summed and other.summed,
        layers=max(one.layers, other.layers),
        gathered=one.gathered and other.gathered,
        again=one.again and other.again,
        closed=one.closed and other.closed,
        deep=one.deep or other.deep,
    )
