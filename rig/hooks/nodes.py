"""Walks autograd's graph."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch import Tensor

from rig.hooks.collectives import Node

_NEARBY = 64  # nodes
_VIEWS = ("ToCopyBackward", "TBackward", "TransposeBackward", "PermuteBackward", "ViewBackward", "_ToTorchTensor")


def inputs_of(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each is not None]


def leaf_behind(node: Node) -> Tensor | None:
    while type(node).__name__.startswith(_VIEWS) and len(inputs := inputs_of(node)) == 1:
        node = inputs[0]
    return getattr(node, "variable", None)


def from_roots(roots: Iterable[Node]) -> list[Node]:
    """Each node comes after all that use its result."""
    users: defaultdict[Node, int] = defaultdict(int)
    nodes = list(dict.fromkeys(roots))
    seen = set(nodes)
    for node in nodes:
        for each in inputs_of(node):
            users[each] += 1
            if each not in seen:
                seen.add(each)
                nodes.append(each)
    order = [each for each in nodes if not users[each]]
    for node in order:
        for each in inputs_of(node):
            users[each] -= 1
            if not users[each]:
                order.append(each)
    return order


def nearest_parameters(node: Node, names: Mapping[int, str]) -> list[str]:
    """Those that a node depends on. `names` is by id."""
    level, seen = [node], {node}
    while level and len(seen) < _NEARBY:
        if found := {names[id(leaf)] for each in level if id(leaf := leaf_behind(each)) in names}:
            return sorted(found, key=lambda name: (name.endswith("bias"), name))
        level = [each for each in dict.fromkeys(n for each in level for n in inputs_of(each)) if each not in seen]
        seen.update(level)
    return []
