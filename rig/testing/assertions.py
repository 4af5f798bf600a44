"""`rig.assert_close`, `rig.assert_same_across_ranks` and `rig.assert_placement`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rig import virtual
from rig.errors import UsageError
from rig.patterns import matches_any
from rig.report.wording import numbered
from rig.sparse.fingerprints import fingerprint
from rig.sparse.layouts import layout_name
from rig.testing.differences import Tolerance, difference, portable
from rig.testing.leaves import Leaf, leaves, readable

_MAX_PROBLEMS = 8


def assert_close(
    actual: object,
    expected: object,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_dtype: bool = True,
) -> None:
    """Assert that `|actual - expected| <= atol + rtol * |expected|` for every element, without densifying either.

    Layout, device, the order of entries, duplicates and explicit zeros do not matter. Each side is a tensor, an array,
    a number, a module or an optimizer, or lists and dicts of them. A tolerance that is not given is torch's default
    for the dtype.
    """
    __tracebackhide__ = True
    tolerance, sides = Tolerance(rtol, atol, equal_nan, check_dtype), ("in actual", "in expected")
    left, right = leaves(actual), leaves(expected)
    problems = []
    for name in left | right:
        if name not in left or name not in right:
            problems.append((name, f"is only {sides[name in right]}"))
        elif found := difference(portable(name, left[name].value), portable(name, right[name].value), sides, tolerance):
            problems.append((name, found))
    if problems:
        raise AssertionError(_message(f"Not close{_on_this_rank()}:", problems))
    if actual is not None and all(leaf.value is None for leaf in left.values()):
        raise _nothing_to_compare("assert_close")


def assert_same_across_ranks(
    value: object,
    *,
    group: "dist.ProcessGroup | None" = None,
    rtol: float = 0.0,
    atol: float = 0.0,
    ignore: str | Iterable[str] = (),
) -> None:
    """Assert that a tensor, module or optimizer, or lists and dicts of them, has one value on all ranks of `group`.

    It is a collective: each rank must call it, and each raises the same error. `ignore` holds patterns of names.
    A module's gradients and running statistics are left out; pass the gradients or its `state_dict()` for those.
    """
    __tracebackhide__ = True
    if not dist.is_initialized():
        raise UsageError("assert_same_across_ranks needs a process group, as in a test marked `distributed`.")
    if dist.get_rank(group) < 0:
        raise UsageError(f"assert_same_across_ranks: rank {dist.get_rank()} is not in the group.")
    tolerance = Tolerance(rtol, atol, equal_nan=True)
    own = {name: leaf.value for name, leaf in _not_ignored(leaves(value), ignore) if leaf.role != "statistic"}
    digests = _all_gather({name: _digest(name, leaf) for name, leaf in own.items()}, group)
    names = list(dict.fromkeys(name for each in digests.values() for name in each))
    problems = [(name, found) for name in names for found in _disagreements(name, own, digests, tolerance, group)]
    if problems:
        raise AssertionError(_message("The ranks disagree:", problems))
    if not names or (value is not None and all(leaf is None for leaf in own.values())):
        raise _nothing_to_compare("assert_same_across_ranks")


def assert_placement(
    value: object, device: torch.device | str | int | None = None, *, ignore: str | Iterable[str] = ()
) -> None:
    """Assert that every tensor of a module, an optimizer or a container is on `device`; with none, on the same one.

    That includes plain attributes, which `.to()` misses, gradients and optimizer state. `ignore` holds patterns of
    names. It looks at this rank alone.
    """
    __tracebackhide__ = True
    tensors = dict(_tensors_to_place(_not_ignored(leaves(value), ignore)))
    if not tensors:
        raise UsageError("assert_placement was given no tensor.")
    first = next(iter(tensors))
    wanted = virtual.device_of(tensors[first]) if device is None else _device_name(device)
    problems = [
        (name, f"({layout_name(tensor)}) is on {found}")
        for name, tensor in tensors.items()
        if (found := virtual.device_of(tensor)) != wanted
    ]
    if problems:
        like = f", like {first or 'the first tensor'}" if device is None else ""
        raise AssertionError(_message(f"Misplaced{_on_this_rank()}; all should be on {wanted}{like}:", problems))


def _disagreements(
    name: str, own: dict[str, Any], digests: dict[int, dict[str, str]], tolerance: Tolerance, group: Any
) -> Iterator[str]:
    """Sends a value only if its digests differ, and only from one rank of the majority."""
    by_digest: dict[str | None, list[int]] = defaultdict(list)
    for rank, each in digests.items():
        by_digest[each.get(name)].append(rank)
    if missing := by_digest.pop(None, None):
        yield f"is missing on {numbered('rank', missing)}"
    if missing or len(by_digest) == 1:
        return
    majority, rank = max(by_digest.values(), key=len), dist.get_rank()
    local = portable(name, own[name])
    reference = [local if rank == majority[0] else None]
    dist.broadcast_object_list(reference, src=majority[0], group=group)
    peers, found = next(ranks for ranks in by_digest.values() if rank in ranks), None
    if peers is not majority and rank == peers[0]:
        sides = f"on {numbered('rank', peers)}", f"on {numbered('rank', majority)}"
        found = difference(local, reference[0], sides, tolerance)
    yield from filter(None, _all_gather(found, group).values())


def _nothing_to_compare(assertion: str) -> UsageError:
    return UsageError(
        f"{assertion} was given nothing to compare: no value, or only None, as gradients are after zero_grad()."
    )


def _digest(name: str, value: Any) -> str:
    return fingerprint(readable(name, value)) if isinstance(value, Tensor) else repr(value)


def _all_gather(own: Any, group: Any) -> dict[int, Any]:
    """Each rank's value, by global rank."""
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, (dist.get_rank(), own), group=group)
    return dict(everyone)


def _not_ignored(found: dict[str, Leaf], ignore: str | Iterable[str]) -> list[tuple[str, Leaf]]:
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    return [(name, leaf) for name, leaf in found.items() if not matches_any(name, patterns)]


def _tensors_to_place(found: list[tuple[str, Leaf]]) -> Iterator[tuple[str, Tensor]]:
    for name, leaf in found:
        tensor = leaf.value
        if not isinstance(tensor, Tensor) or leaf.role == "setting":
            continue
        # The kernels of every device accept a CPU scalar.
        if not (leaf.role == "attribute" and tensor.dim() == 0 and virtual.device_of(tensor) == "cpu"):
            yield name, tensor
        if leaf.role == "parameter" and tensor.is_leaf and tensor.grad is not None:
            yield f"{name}.grad", tensor.grad


def _device_name(given: torch.device | str | int) -> str:
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device is one such as 'cpu', 'cuda' or 'cuda:1', not {given!r}.") from error
    if device.type == "cuda" and device.index is None:
        return f"cuda:{torch.cuda.current_device() if torch.cuda.is_available() else 0}"
    return "cpu" if device.type == "cpu" else str(device)


def _on_this_rank() -> str:
    return f" on rank {dist.get_rank()}" if dist.is_initialized() else ""


def _message(headline: str, problems: list[tuple[str, str]]) -> str:
    lines = [f"  {name or 'the value'} {problem}" for name, problem in problems[:_MAX_PROBLEMS]]
    more = [f"  and {len(problems) - _MAX_PROBLEMS:,} more"] if len(problems) > _MAX_PROBLEMS else []
    return "\n".join([headline, *lines, *more])
