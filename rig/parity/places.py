"""Works out where the tensors that a script shards by hand belong in the whole model.

Only names and shapes are known, so the result is a guess. A wrong one gives other gradients, and never a match.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from rig.parity.runs import are_equal
from rig.parity.shards import Run, is_later_stage
from rig.store.traces import Place, Trace

Places = list[dict[str, Place]]  # by rank, and the name that the tensor has there
_Shape = tuple[int, ...]
_Names = list[dict[str, str]]  # by rank, and the name there: the name in the whole model
_MOST_INTERLEAVED = 1 << 16  # rows. Each is a range of its own


def guesses(ranks: Run, whole: Trace) -> list[Places]:
    """The ranks' parts in blocks, and then interleaved. Empty if rank 0 has the whole model, or if nothing fits."""
    if not misfits(ranks, whole) and not any(_unused(ranks)):
        return []
    found = [each for interleaved in (False, True) if (each := _guess(ranks, whole, interleaved))]
    return found[:1] if found[:1] == found[1:] else found


def misfits(ranks: Run, whole: Trace) -> list[str]:
    """One process's trained tensors that are sharded: rank 0 has another shape, or the ranks hold other tensors."""
    first = ranks[0].shapes
    names = [name for name in whole.steps[0].weights if name in whole.shapes and first.get(name) != whole.shapes[name]]
    return names if names and differ(ranks) else [name for name in names if name in first]


def differ(ranks: Run) -> bool:
    """Whether the ranks train different tensors."""
    return any(_private(ranks, [each.epsilons for each in ranks]))


def by_rank(ranks: Run) -> Places | None:
    """For a recording, which has no whole model to go by: what differs between ranks counts as a tensor of its own."""
    if not differ(ranks):
        return None
    places: Places = [{} for _ in ranks]
    for name in _private(ranks, [each.shapes for each in ranks]):
        holders = [each for each in ranks if name in each.shapes]
        alike = all(_are_copies(holders[0], [name], each, [name]) for each in holders)
        for each in holders:
            places[each.rank][name] = Place(name=name if alike else f"{name} of rank {each.rank}")
    return places


def keep_names(places: Sequence[Mapping[str, Place]]) -> bool:
    """Whether each rank only has some of the model's tensors, so that they mean the same at any world size."""
    return all(place == Place(name=name) for each in places for name, place in each.items())


def _private(ranks: Run, known: Sequence[Iterable[str]]) -> Iterator[str]:
    names = dict.fromkeys(name for each in known for name in each)
    return (name for name in names if not all(_are_copies(ranks[0], [name], each, [name]) for each in ranks[1:]))


def _are_copies(
    left: Trace, ours: Sequence[str], right: Trace, theirs: Sequence[str], *, at_start: bool = False
) -> bool:
    if [left.shapes.get(name) for name in ours] != [right.shapes.get(name) for name in theirs]:
        return False
    x, y = ([part for s in each.steps for part in (s.weights, s.untrained, s.gradients)] for each in (left, right))
    parts = list(zip(x, y, strict=False))[: 2 if at_start else None]
    return all(are_equal(a.get(name), b.get(other)) for a, b in parts for name, other in zip(ours, theirs, strict=True))


def _unused(ranks: Run) -> list[set[str]]:
    """In a pipeline, each stage may build the whole model, and train only its own layers."""
    if not any(is_later_stage(each, ranks[0]) for each in ranks):
        return [set() for _ in ranks]
    used = [
        {name for s in each.steps for name, gradient in s.gradients.items() if gradient is not None} for each in ranks
    ]
    return [(set().union(*used) - own) & each.shapes.keys() for each, own in zip(ranks, used, strict=True)]


def _guess(ranks: Run, whole: Trace, interleaved: bool) -> Places | None:
    unused = _unused(ranks)
    names = [{name: name for name in each.shapes if name not in unused[each.rank]} for each in ranks]
    for prefix in dict.fromkeys(prefix for name in whole.shapes for prefix in _lists(name)):
        _renumber(ranks, names, whole, prefix, interleaved)
    places = [{name: Place(name="") for name in sorted(each)} for each in unused]
    owns = [{new: old for old, new in each.items()} for each in names]
    for name, shape in whole.shapes.items():
        holders = {rank: own[name] for rank, own in enumerate(owns) if name in own}
        if holders and all(ranks[rank].shapes[own] == shape for rank, own in holders.items()):
            is_plain = list(holders.values()) == [name] * len(ranks)
            found = {} if is_plain else dict.fromkeys(holders, Place(name=name))
        elif not (found := _concatenated(ranks, holders, name, shape, interleaved)) and name in whole.epsilons:
            return None
        for rank, place in found.items():
            places[rank][holders[rank]] = place
    return places if any(places) else None


def _lists(name: str) -> Iterator[str]:
    """The prefixes that are followed by an index, as that of a ModuleList is."""
    words = name.split(".")
    yield from ("".join(f"{each}." for each in words[:at]) for at, word in enumerate(words) if word.isdigit())


def _index(name: str, prefix: str) -> int | None:
    word = name.removeprefix(prefix).partition(".")[0]
    return int(word) if name.startswith(prefix) and word.isdigit() else None


def _renumber(ranks: Run, names: _Names, whole: Trace, prefix: str, interleaved: bool) -> None:
    """If each rank numbers its part of a list from 0, give the members the numbers that they have in one process."""
    wanted = sorted({index for name in whole.shapes if (index := _index(name, prefix)) is not None})
    members = [
        {old: index for old, new in each.items() if (index := _index(new, prefix)) is not None} for each in names
    ]
    own = {rank: sorted(set(each.values())) for rank, each in enumerate(members) if each}
    if {index for each in own.values() for index in each} == set(wanted):
        return
    listed = {rank: list(members[rank]) for rank in own}
    for rank, positions in _divided(ranks, listed, lambda rank: len(own[rank]), len(wanted), interleaved).items():
        for old, index in members[rank].items():
            rest = names[rank][old].removeprefix(f"{prefix}{index}")
            names[rank][old] = f"{prefix}{wanted[positions[own[rank].index(index)]]}{rest}"


def _concatenated(
    ranks: Run, holders: Mapping[int, str], name: str, whole: _Shape, interleaved: bool
) -> dict[int, Place]:
    shapes = {rank: ranks[rank].shapes[own] for rank, own in holders.items()}
    if any(len(each) != len(whole) for each in shapes.values()):
        return {}
    if any(ranks[rank].sharded.get(own) for rank, own in holders.items()):  # a wrapper shards it again
        return {}
    if len(dims := {dim for each in shapes.values() for dim, size in enumerate(each) if size != whole[dim]}) != 1:
        return {}
    dim, listed = dims.pop(), {rank: [own] for rank, own in holders.items()}
    parts = _divided(
        ranks, listed, lambda rank: shapes[rank][dim], whole[dim], interleaved and whole[dim] <= _MOST_INTERLEAVED
    )
    return {
        rank: Place(name=name, dim=dim, start=own.start, step=own.step, length=whole[dim])
        for rank, own in parts.items()
    }


def _divided(
    ranks: Run, names: Mapping[int, Sequence[str]], size: Callable[[int], int], total: int, interleaved: bool
) -> dict[int, range]:
    """Each rank's positions in the whole. Ranks with the same values may be replicas, or shards that began alike."""

    def first_copy(rank: int, at_start: bool) -> int:
        return next(
            each for each in names if _are_copies(ranks[each], names[each], ranks[rank], names[rank], at_start=at_start)
        )

    tries = [{rank: first_copy(rank, at_start) for rank in names} for at_start in (False, True)]
    for keys in (*tries, {rank: rank for rank in names}):
        sizes = {key: size(rank) for rank, key in keys.items()}
        if sum(sizes.values()) == total:
            parts = [range(at, total, len(sizes)) for at in range(len(sizes))]
            if not interleaved or list(map(len, parts)) != list(sizes.values()):
                stops = accumulate(sizes.values())
                parts = [range(stop - length, stop) for stop, length in zip(stops, sizes.values(), strict=True)]
            return {rank: parts[list(sizes).index(key)] for rank, key in keys.items()}
    return {}
