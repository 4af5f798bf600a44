"""Walks autograd's graph."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from torch import Tensor, nn

from rig.hooks.collectives import Node

_NEARBY = 64  # nodes
_VIEWS = ("ToCopyBackward", "TBackward", "TransposeBackward", "PermuteBackward", "ViewBackward", "_ToTorchTensor")
_MOVES = (
    *_VIEWS,
    *("Clone", "Copy", "Alias", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Repeat", "AsStrided"),
    *("Cat", "Stack", "ConstantPad", "Slice", "Select", "Split", "Unbind", "Index", "Gather"),
)


def inputs_of(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each is not None]


def leaf_behind(node: Node) -> Tensor | None:
    while type(node).__name__.startswith(_VIEWS) and len(inputs := inputs_of(node)) == 1:
        node = inputs[0]
    return getattr(node, "variable", None)


def moved_from(nodes: Iterable[Node]) -> list[Node]:
    """These nodes, and those whose results they only copy, cast or rearrange."""
    found = list(dict.fromkeys(nodes))
    for node in found:
        if type(node).__name__.startswith(_MOVES):
            found.extend(each for each in inputs_of(node) if each not in found)
    return found


def saved_constants(node: Node) -> Iterator[Tensor]:
    """The tensors without a gradient that a node has saved, or those that they are views of, other than parameters."""
    for name in (each for each in dir(node) if each.startswith("_raw_saved_")):
        with suppress(RuntimeError):  # an earlier pass has freed it, which the next one will report
            raw = getattr(node, name)
            # Reading one that has a hook would run that hook, and so repeat a checkpoint's forward pass.
            if all(e is None or e.unpack_hook is None for e in (raw if isinstance(raw, tuple) else [raw])):
                saved = node.saved_tensors if name == "_raw_saved_tensors" else getattr(node, name.removeprefix("_raw"))
                for each in saved if isinstance(saved, tuple) else [saved]:
                    if isinstance(each, Tensor) and not each.requires_grad:
                        whole = each if each._base is None else each._base
                        yield from () if isinstance(whole, nn.Parameter) else (whole,)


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
