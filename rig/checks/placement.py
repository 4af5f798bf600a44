"""Is every tensor where its replica or rank needs it, and does the wrapper carry it?"""

from collections import defaultdict

from rig.checks.check import Check
from rig.checks.finding_log import FindingLog, RawFinding
from rig.checks.ranks import RankState, split_by_majority
from rig.patterns import matches_any
from rig.report.wording import listed, numbered
from rig.store.events import Buffers, Connected, Inspected, LostUpdate, Replicated, Updating
from rig.store.reader import Step
from rig.store.records import Plan


class PlacementCheck(Check):
    """A plain attribute on another device is a fault only if it is used there, and then torch raises."""

    family = "placement"

    def __init__(self, plan: Plan, ranks: dict[int, RankState], log: FindingLog) -> None:
        super().__init__(plan, ranks, log)
        self._most_replicas = 0
        self._constants: dict[str, dict[int, str]] | None = None  # as the first step found them

    def see(self, step: Step) -> None:
        for rank, connected in step.of(Connected):
            if tables := connected.forced_by:
                message = f"The gradients of {listed(tables)} are sparse, so the rig used gloo. NCCL would crash."
                raw = RawFinding("placement.needs-gloo", message, tables[0], [rank], time=connected.time)
                self.log.add(raw)
        inspections = dict(step.of(Inspected))
        for rank, inspected in inspections.items():
            self._check_devices(rank, inspected)
        self._compare_operands(_by_name({rank: event.operands for rank, event in inspections.items()}), inspections)
        self._compare_constants(inspections)
        self._compare_buffers(dict(step.of(Buffers)))
        for rank, replicated in step.of(Replicated):
            self.count(replicated.tensors)
            self._most_replicas = max(self._most_replicas, replicated.replicas)
            if replicated.unsplit:
                message = f"DataParallel gave each of its {replicated.replicas} replicas the whole input."
                self.found(RawFinding("placement.unsplit-input", message), rank, replicated)
            for lost in replicated.lost:
                self.found(self._lost_update(lost, rank), rank, replicated)
        for rank, updating in step.of(Updating):
            self._check_state(rank, updating)

    def finish(self) -> None:
        if self.plan.strategy == "dp" and self.plan.world_size > 1 and self._most_replicas < 2 and self.ran_to_the_end:
            message = "DataParallel never ran two replicas: the loss did not call it, or the batch made one share."
            self.log.add(RawFinding("run.nothing-compared", message, case="With strategy dp or ddp"))
            self.log.incomplete_families.add(self.family)
        devices = {tensor.device for state in self.ranks.values() for tensor in state.tensors.values()}
        if devices == {"cpu"} and not any(state.on_gpus for state in self.ranks.values()):
            self.skip("devices", "every tensor is on the CPU")

    def _check_devices(self, rank: int, inspected: Inspected) -> None:
        state = self.ranks[rank]
        self.count(len(state.tensors))
        for tensor in state.tensors.values():
            # A second model, such as an average of the weights, may be kept on the CPU.
            if state.device in (None, tensor.device) or tensor.role == "attribute" or tensor.model:
                continue
            if tensor.role == "parameter" and tensor.layout != "dense":
                message = f"{tensor.name} is a {tensor.layout} parameter, and `.to()` left it on {tensor.device}."
                raw = RawFinding("placement.sparse-parameter", message, tensor.name, severity="warning")
                self.found(raw, rank, inspected)
            else:
                message = (
                    f"The {tensor.role} {tensor.name} is on {tensor.device}; this rank's device is {state.device}."
                )
                self.found(
                    RawFinding("placement.wrong-device", message, tensor.name, severity="warning"), rank, inspected
                )

    def _check_state(self, rank: int, updating: Updating) -> None:
        for parameter in updating.parameters:
            for key, device in parameter.misplaced_state.items():
                message = (
                    f"{updating.optimizer}'s `{key}` for {parameter.name} is on {device}, and the parameter is not."
                )
                raw = RawFinding("placement.optimizer-state", message, parameter.name, severity="warning")
                self.found(raw, rank, updating)

    def _compare_constants(self, inspections: dict[int, Inspected]) -> None:
        """A dense attribute is an operand if a step leaves it as it is. One that changes is a rank's own state."""
        now = _by_name({rank: event.constants for rank, event in inspections.items()})
        if self._constants is None:
            self._constants = now if inspections else None
        else:
            self._compare_operands(
                {name: each for name, each in now.items() if self._constants.get(name) == each}, inspections
            )

    def _compare_operands(self, operands: dict[str, dict[int, str]], inspections: dict[int, Inspected]) -> None:
        for name, values in operands.items():
            shapes = {tensor.shape for rank in values if (tensor := self.ranks[rank].tensors.get(name))}
            if matches_any(name, self.plan.rank_local):
                self.skip(f"{name} across ranks", "it is listed in rank_local")
            elif len(shapes) > 1:
                self.skip(f"{name} across ranks", "its shape differs by rank, so each rank has its own")
            elif (split := split_by_majority(values))[1]:
                agreeing, others = split
                message = f"{name} differs on {numbered('rank', others)} from {numbered('rank', agreeing)}."
                self.found(
                    RawFinding("placement.operands-differ", message, name, others), others[0], inspections[others[0]]
                )

    def _compare_buffers(self, buffers: dict[int, Buffers]) -> None:
        for name, values in _by_name({rank: event.fingerprints for rank, event in buffers.items()}).items():
            first = min(values)
            others = [rank for rank, value in values.items() if value != values[first]]
            if others and not matches_any(name, self.plan.rank_local):
                message = (
                    f"The buffer {name} changed on {numbered('rank', others)}; DDP overwrites it with rank {first}'s."
                )
                self.found(RawFinding("placement.update-lost", message, name, others), others[0], buffers[others[0]])

    def _lost_update(self, lost: LostUpdate, rank: int) -> RawFinding:
        replicas = numbered("replica", lost.replicas)
        if lost.how == "in place":
            message = f"Forward changed {lost.name} in place on {replicas}. Only replica 0's changes reach the model."
        else:
            message = f"Forward assigned to {lost.name} on {replicas}. Replicas are copies, so the model never sees it."
        tensor = self.ranks[rank].tensors.get(lost.name)
        return RawFinding(
            "placement.update-lost",
            message,
            lost.name,
            lost.replicas,
            severity="error" if lost.how == "buffer assigned" else None,
            case="With max_norm" if tensor and tensor.max_norm else None,
        )


def _by_name(fingerprints: dict[int, dict[str, str]]) -> dict[str, dict[int, str]]:
    """The tensors that several ranks have, each with its fingerprint by rank."""
    by_name: dict[str, dict[int, str]] = defaultdict(dict)
    for rank, named in fingerprints.items():
        for name, value in named.items():
            by_name[name][rank] = value
    return {name: values for name, values in by_name.items() if len(values) > 1}
