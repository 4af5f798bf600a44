"""Checks that every tensor is on the device of its replica or rank, and that the wrapper keeps its updates."""

from collections import defaultdict
from dataclasses import replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, Inconclusive, RawFinding, Skip
from rig.checks.ranks import split_by_majority
from rig.checks.updates import PairedStep
from rig.patterns import matches_any
from rig.report.wording import listed, numbered
from rig.store.events import Buffers, Connected, Inspected, LostUpdate, Replicated, Uninitialised, Updating, Wrapping


class PlacementCheck(JournalCheck):
    """A plain attribute on another device is a fault only if it is used there, and then torch raises."""

    family = "placement"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._most_replicas = 0
        self._constants: dict[str, dict[int, str]] | None = None  # as the first step found them

    def see(self, step: PairedStep) -> Outputs:
        for rank, connected in step.of(Connected):
            if tables := connected.forced_by:
                message = f"The gradients of {listed(tables)} are sparse, so the rig used gloo. NCCL would crash."
                yield RawFinding("placement.needs-gloo", message, tables[0], [rank], time=connected.time)
        yield from self._compare_order(step)
        for rank, empty in step.of(Uninitialised):
            message = f"{empty.name} still has whatever its memory held after `to_empty`."
            message += " Its module's forward pass uses it." * empty.used
            raw = RawFinding("placement.uninitialised", message, empty.name, where=empty.where)
            yield self.at(rank, empty, raw.as_error(empty.used))
        inspections = dict(step.of(Inspected))
        for rank, inspected in inspections.items():
            yield from self._check_devices(rank, inspected)
        operands = _by_name({rank: event.operands for rank, event in inspections.items()})
        yield from self._compare_operands(operands, inspections)
        yield from self._compare_constants(inspections)
        yield from self._compare_buffers(dict(step.of(Buffers)))
        for rank, replicated in step.of(Replicated):
            yield Count(replicated.tensors)
            self._most_replicas = max(self._most_replicas, replicated.replicas)
            if replicated.unsplit:
                message = f"DataParallel gave each of its {replicated.replicas} replicas the whole input."
                yield self.at(rank, replicated, RawFinding("placement.unsplit-input", message))
            for lost in replicated.lost:
                yield self.at(rank, replicated, self._lost_update(lost, rank))
        for rank, updating in step.of(Updating):
            yield from self._check_state(rank, updating)

    def finish(self) -> Outputs:
        if (
            self.plan.strategy == "dp"
            and self.plan.world_size > 1
            and self._most_replicas < 2
            and self.context.finished
        ):
            message = (
                "DataParallel never ran two replicas: the loss did not call it, or the batch was too small to split."
            )
            yield RawFinding("run.nothing-compared", message, case="With strategy dp or ddp")
            yield Inconclusive(self.family)
        devices = {tensor.device for state in self.ranks.values() for tensor in state.tensors.values()}
        if devices == {"cpu"} and not any(state.on_gpus for state in self.ranks.values()):
            yield Skip("devices", "every tensor is on the CPU")

    def _compare_order(self, step: PairedStep) -> Outputs:
        """DDP pairs the ranks' tensors by their positions, and compares only their shapes."""
        firsts: dict[tuple[tuple[int, ...], frozenset[str]], tuple[int, Wrapping]] = {}
        for rank, own in (each for each in step.of(Wrapping) if each[1].ranks):
            first, usual = firsts.setdefault((own.ranks, frozenset(own.carried)), (rank, own))
            for name, other in zip(own.carried, usual.carried, strict=False):
                if name != other and rank != first:
                    message = f"DDP pairs {name} on rank {rank} with {other} on rank {first}."
                    raw = RawFinding("placement.order-differs", message, name, where=own.where, subject="order")
                    yield self.at(rank, own, raw)
                    break

    def _check_devices(self, rank: int, inspected: Inspected) -> Outputs:
        state = self.ranks[rank]
        yield Count(len(state.tensors))
        for tensor in state.tensors.values():
            # A second model, such as an average of the weights, may be kept on the CPU.
            if state.device in (None, tensor.device) or tensor.role == "attribute" or tensor.model:
                continue
            code, name, device = "placement.wrong-device", tensor.name, tensor.device
            message = f"The {tensor.role} {name} is on {device}; this rank's device is {state.device}."
            if tensor.role == "parameter" and tensor.layout != "dense":
                code = "placement.sparse-parameter"
                message = f"{name} is a {tensor.layout} parameter, and `.to()` left it on {device}."
            yield self.at(rank, inspected, RawFinding(code, message, name, severity="warning"))

    def _check_state(self, rank: int, updating: Updating) -> Outputs:
        for each in updating.parameters:
            for key, device in each.misplaced_state.items():
                message = f"{updating.optimizer}'s `{key}` for {each.name} is on {device}, and the parameter is not."
                raw = RawFinding("placement.optimizer-state", message, each.name, severity="warning")
                yield self.at(rank, updating, raw)

    def _compare_constants(self, inspections: dict[int, Inspected]) -> Outputs:
        """A dense attribute is compared only if a step does not change it. Otherwise it is per-rank state."""
        now = _by_name({rank: event.constants for rank, event in inspections.items()})
        if self._constants is None:
            self._constants = now if inspections else None
        else:
            unchanged = {name: each for name, each in now.items() if self._constants.get(name) == each}
            yield from self._compare_operands(unchanged, inspections)

    def _compare_operands(self, operands: dict[str, dict[int, str]], inspections: dict[int, Inspected]) -> Outputs:
        for name, values in operands.items():
            shapes = {tensor.shape for rank in values if (tensor := self.ranks[rank].tensors.get(name))}
            if matches_any(name, self.plan.rank_local):
                yield Skip(f"{name} across ranks", "it is listed in rank_local")
            elif len(shapes) > 1:
                yield Skip(f"{name} across ranks", "its shape differs by rank, so each rank has its own")
            elif any(self._is_beside_shard(name, rank) or self._is_part(name, rank) for rank in values):
                yield Skip(f"{name} across ranks", "its module is sharded by hand, so each rank has its own")
            elif (split := split_by_majority(values))[1]:
                agreeing, others = split
                message = f"{name} differs on {numbered('rank', others)} from {numbered('rank', agreeing)}."
                raw = RawFinding("placement.operands-differ", message, name, others)
                yield self.at(others[0], inspections[others[0]], raw)

    def _is_part(self, name: str, rank: int) -> bool:
        """A frozen parameter gets no gradient that would show whether it is a shard."""
        state = self.ranks[rank]
        divided = state.followed.shards or len(self.context.copies.sharers(rank)) > 1
        return bool(divided) and name in state.tensors and state.tensors[name].role == "parameter"

    def _is_beside_shard(self, name: str, rank: int) -> bool:
        module = name.rpartition(".")[0]
        names = (each for shards in self.ranks[rank].followed.shards for each in shards.names)
        return any(each.rpartition(".")[0] == module and self.context.copies.regions(each, rank) for each in names)

    def _compare_buffers(self, buffers: dict[int, Buffers]) -> Outputs:
        for name, values in _by_name({rank: event.fingerprints for rank, event in buffers.items()}).items():
            first = min(values)
            others = [rank for rank, value in values.items() if value != values[first]]
            if others and not matches_any(name, self.plan.rank_local):
                who = numbered("rank", others)
                message = f"The buffer {name} changed on {who}; DDP overwrites it with rank {first}'s."
                yield self.at(others[0], buffers[others[0]], RawFinding("placement.update-lost", message, name, others))

    def _lost_update(self, lost: LostUpdate, rank: int) -> RawFinding:
        replicas = numbered("replica", lost.replicas)
        message = f"Forward assigned to {lost.name} on {replicas}. Replicas are copies, so the model never sees it."
        if lost.how == "in place":
            message = f"Forward changed {lost.name} in place on {replicas}. Only replica 0's changes reach the model."
        tensor = self.ranks[rank].tensors.get(lost.name)
        case = "With max_norm" if tensor and tensor.max_norm else None
        raw = RawFinding("placement.update-lost", message, lost.name, lost.replicas, case=case)
        return replace(raw, severity="error") if lost.how == "buffer assigned" else raw


def _by_name(fingerprints: dict[int, dict[str, str]]) -> dict[str, dict[int, str]]:
    """The tensors that several ranks have, each with its fingerprint by rank."""
    by_name: dict[str, dict[int, str]] = defaultdict(dict)
    for rank, named in fingerprints.items():
        for name, value in named.items():
            by_name[name][rank] = value
    return {name: values for name, values in by_name.items() if len(values) > 1}
