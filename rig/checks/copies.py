"""Decides which ranks hold copies of a parameter that no wrapper manages, and which hold shards or their own.

It goes by what the script does. A gradient that ranks reduce belongs to copies. A parameter behind the script's own
collectives is a shard, and its copies are on the ranks that have the same place in their groups. Each stage of a
pipeline has its own parameters, unless they are tied. Equal starting weights count only where nothing else tells.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from rig.checks.first_batches import fed_by_rank, inputs_in
from rig.checks.ranks import RankState
from rig.checks.updates import PairedStep, Update
from rig.store.events import Followed, HandShards, ModelParallel, Reduced, Wrapping

Ranks = tuple[int, ...]


class Copies:
    def __init__(self) -> None:
        self.starts: dict[str, dict[int, str]] = {}
        """By name and rank, the fingerprint at the first update of each parameter that no wrapper manages."""
        self.new: set[str] = set()
        """The names whose first update is in this step."""
        self.renamed: list[dict[int, str]] = []
        """The tables that stages of a pipeline tie under different names, each with its name by rank."""
        self._ranks: Mapping[int, RankState] = {}
        self._groups: dict[str, dict[int, Ranks]] = {}
        self._regions: dict[int, dict[str, list[HandShards]]] = defaultdict(dict)  # by rank and name
        self._copies: dict[int, set[str]] = defaultdict(set)
        self._shared: dict[tuple[str, str], set[Ranks]] = defaultdict(set)  # by what was shared, and name
        self._equal_gradients: dict[str, list[Ranks]] = {}  # at the first update with gradients
        self._inputs: dict[int, tuple[str, ...]] = {}
        self._tensor: dict[int, Ranks] = {}
        self._pipeline: dict[int, Ranks] = {}
        self._sharers: dict[int, Ranks] = {}
        self._one_start = True  # all ranks began with the same model

    def of(self, name: str, rank: int) -> Ranks | None:
        """The ranks that should agree with this one, apart from a wrapper's group. `None` if nothing shows which."""
        return self._groups.get(name, {}).get(rank)

    def regions(self, name: str, rank: int) -> list[HandShards]:
        """The groups over which the script has divided a parameter."""
        return [each for each in self._regions[rank].get(name, ()) if self._divides(each, name, rank)]

    def across_meshes(self, name: str, ranks: Iterable[int]) -> list[Ranks]:
        """The ranks that hold the same shard of a parameter, although its wrapper does not connect them."""
        shardings = {rank: each for rank in ranks if (each := self._ranks[rank].shardings.get(name))}
        firsts = (rank for rank, each in shardings.items() if each.replicas[:1] == (rank,))

        def part(rank: int) -> Hashable:
            return shardings[rank].boxes[name], self._shape(name, rank), self._place(name, rank)

        return [each for each in _classes(firsts, part) if len({shardings[rank].ranks[:1] for rank in each}) > 1]

    def is_part(self, name: str, rank: int) -> bool:
        """Whether other ranks hold something else under this name, by design."""
        return bool(self.regions(name, rank)) or rank in self._pipeline

    def averaged_over(self, region: HandShards, name: str, rank: int) -> bool:
        """Whether a wrapper, or the script, combines the parameter's gradients from ranks of that region."""
        state = self._ranks[rank]
        wrapper = state.shardings[name].ranks if name in state.shardings else state.groups.get(name, ())
        reducing = (each for each in (wrapper, *self._shared.get(("gradient", name), ())) if rank in each)
        return any(len({*each} & {*region.ranks}) > 1 for each in reducing)

    def is_reduced(self, name: str) -> bool:
        """Whether the script itself combines the ranks' gradients of it."""
        return bool(self._shared.get(("gradient", name)))

    def tensor_group(self, rank: int) -> Ranks:
        return self._tensor.get(rank, ())

    def pipeline(self, rank: int) -> Ranks:
        return self._pipeline.get(rank, ())

    def sharers(self, rank: int) -> Ranks:
        """The ranks that compute parts of the model for this rank's samples."""
        return self._sharers.get(rank, (rank,))

    def are_data_parallel(self, ranks: Sequence[int]) -> bool:
        """Whether they train one model on samples of their own. Model-parallel ranks share their batch by design."""
        return not {*ranks} <= {*self.sharers(ranks[0])}

    def see(self, step: PairedStep, ranks: Mapping[int, RankState]) -> None:
        self._ranks, self.new = ranks, set()
        if len(ranks) == 1:
            return
        changed = any(any(step.of(kind)) for kind in (ModelParallel, Followed, Wrapping))
        for name, by_rank in step.updates.items():
            firsts = {rank: made[0] for rank, made in by_rank.items()}
            starts = {r: u.before.start for r, u in firsts.items() if u.before.start and name not in ranks[r].shardings}
            if starts:
                self.starts[name], changed = starts, True
                self.new.add(name)
                self._equal_gradients.pop(name, None)
            if name in self.starts and name not in self._equal_gradients:
                changed |= self._compare_gradients(name, firsts, step)
        if changed:
            self._decide(step)

    def _compare_gradients(self, name: str, updates: Mapping[int, Update], step: PairedStep) -> bool:
        """This shows a reduction that went through another tensor, such as a bucket."""
        gradients = {
            r: each.fingerprint
            for r, u in updates.items()
            if (each := u.before.gradient) and each.peak and each.fingerprint
        }
        if gradients:
            self._equal_gradients[name] = [each for each in _classes(gradients, gradients.__getitem__) if len(each) > 1]
        for group in self._equal_gradients.get(name, ()):
            local = {r: tuple(g.local) for r, each in step.of(Reduced) for g in each.gradients if g.name == name}
            if len({local.get(rank) for rank in group}) > 1:
                self._shared["gradient", name].add(group)
        return bool(gradients)

    def _decide(self, step: PairedStep) -> None:
        for rank, followed in step.of(Followed):
            self._copies[rank], self._regions[rank] = set(followed.copies), {}
            for shards in followed.shards:
                for name in shards.names:
                    self._regions[rank].setdefault(name, []).append(shards)
            for shared in followed.shared:
                for name in shared.names:
                    self._shared[shared.what, name].add(shared.ranks)
        self._inputs = inputs_of(step) or self._inputs
        declared = [each for state in self._ranks.values() for each in state.model_parallel.items()]
        regions = (each for rank, names in self._regions.items() for name in names for each in self.regions(name, rank))
        tensor = {ranks for how, ranks in declared if how == "tensor"} | {e.ranks for e in regions if e.how == "tensor"}
        pipeline = {ranks for how, ranks in declared if how == "pipeline" and not self._are_replicas(ranks)}
        self._tensor, self._pipeline, self._sharers = _joined(tensor), _joined(pipeline), _joined(tensor | pipeline)
        self._one_start = all(len(set(each.values())) == 1 for each in self.starts.values())
        self._groups = {name: self._group(name) for name in self.starts.keys() | set().union(*self._copies.values())}
        self.renamed = [each for pipeline in sorted(set(self._pipeline.values())) for each in self._renamed(pipeline)]

    def _are_replicas(self, ranks: Ranks) -> bool:
        """Ranks that hold the same model are no pipeline, whatever they send each other."""
        groups = set(self._ranks[ranks[0]].groups.values()) if ranks[0] in self._ranks else set()
        return bool(groups) and all(len({*ranks} & {*each}) > 1 for each in groups)

    def _renamed(self, pipeline: Ranks) -> Iterator[dict[int, str]]:
        """An output layer starts with the very numbers of another stage's table only if the script has copied them."""
        holders: dict[str, dict[int, str]] = defaultdict(dict)
        for name, starts in self.starts.items():
            for rank in (each for each in pipeline if each in starts and self._is_used(name, each)):
                holders[starts[rank]][rank] = name
        for names in holders.values():
            tables = [name in self._ranks[rank].followed.tables for rank, name in names.items()]
            shared = all(("weights", name) in self._shared for name in names.values())
            if len(set(names.values())) > 1 and any(tables) and (shared or not all(tables)):
                yield names

    def _is_used(self, name: str, rank: int) -> bool:
        return name in self._copies[rank] or name in self._regions[rank]

    def _divides(self, region: HandShards, name: str, rank: int) -> bool:
        """Where data-parallel code can have the same graph, it would have different batches."""
        if region.deep or self.averaged_over(region, name, rank):
            return False
        inputs = {self._inputs.get(each) for each in region.ranks}
        return not region.doubtful or (region.how == "tensor" and len(inputs) == 1 and None not in inputs)

    def _group(self, name: str) -> dict[int, Ranks]:
        starts = {r: each for r, each in self.starts.get(name, {}).items() if name not in self._ranks[r].groups}
        links = [_among(each, starts) for each in self._links(name, starts)]
        copies = {rank for rank, names in self._copies.items() if name in names}
        links += [_among(each, copies) for each in set(self._tensor.values())]
        groups = _joined(part for link in links for part in _classes(link, lambda rank: self._shape(name, rank)))
        return {rank: group for rank, group in groups.items() if len(group) > 1 or self.is_part(name, rank)}

    def _links(self, name: str, starts: dict[int, str]) -> Iterator[Ranks]:
        """Sets of ranks that hold copies. They may overlap."""
        yield from (reducing := self._shared.get(("gradient", name), set()))
        # The script has chosen a data-parallel group. If all else is the same on all ranks, it may be the wrong one.
        chosen = {rank for each in reducing if not {*each} <= {*self.sharers(each[0])} for rank in each}
        chosen = set() if self._one_start and not self._sharers else chosen
        for group in _classes(starts.keys() - chosen, lambda rank: self._place(name, rank)):
            seen = all(self._is_used(name, rank) for rank in group)
            alike = len({starts[rank] for rank in group}) == 1 or group in self._equal_gradients.get(name, ())
            yield from [group] if seen or alike else ((rank,) for rank in group)
        for rank in starts:
            unsure = (each for each in self._regions[rank].get(name, ()) if not self._divides(each, name, rank))
            yield from (each.ranks for each in unsure if each.ranks[0] == rank and self._module_alike(name, each.ranks))
        if self._pipeline:
            yield from self._ties(name, starts)

    def _ties(self, name: str, starts: dict[int, str]) -> Iterator[Ranks]:
        """Stages that were built from one seed start alike, but only a table is commonly used by two of them."""
        using = {rank for rank in starts if self._is_used(name, rank)}
        for pipeline in set(self._pipeline.values()):
            stages = _among(pipeline, using)
            yield from (_among(each, stages) for each in self._shared.get(("weights", name), ()))
            tables = (rank for rank in stages if name in self._ranks[rank].followed.tables)
            yield from _classes(tables, starts.__getitem__)

    def _place(self, name: str, rank: int) -> Hashable:
        stage = self._pipeline[rank].index(rank) if rank in self._pipeline else None
        return stage, *((each.how, each.ranks.index(rank)) for each in self._regions[rank].get(name, ()))

    def _shape(self, name: str, rank: int) -> Hashable:
        return tensor.shape if (tensor := self._ranks[rank].tensors.get(name)) else None

    def _module_alike(self, name: str, ranks: Ranks) -> bool:
        """A bias of zeros starts alike in shards too, so the module's other parameters must as well."""
        module = name.rpartition(".")[0]
        members = (each for other, each in self.starts.items() if other.rpartition(".")[0] == module)
        return all(len({each.get(rank) for rank in ranks}) == 1 for each in members)


def inputs_of(step: PairedStep) -> dict[int, tuple[str, ...]]:
    return {rank: inputs_in(own) for rank, own in fed_by_rank(step).items()}


def _among(ranks: Iterable[int], allowed: Iterable[int]) -> Ranks:
    return tuple(sorted({*ranks}.intersection(allowed)))


def _classes(ranks: Iterable[int], key: Callable[[int], Hashable]) -> list[Ranks]:
    classes: dict[Hashable, list[int]] = defaultdict(list)
    for rank in sorted(ranks):
        classes[key(rank)].append(rank)
    return [tuple(each) for each in classes.values()]


def _joined(links: Iterable[Ranks]) -> dict[int, Ranks]:
    """For each rank, all that a chain of links connects it to."""
    groups: dict[int, Ranks] = {}
    for link in set(links):
        group = tuple(sorted(set(link).union(*{groups.get(rank, ()) for rank in link})))
        groups.update(dict.fromkeys(group, group))
    return groups
