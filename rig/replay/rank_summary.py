"""What each rank tells rank 0 about a step. It holds no tensor."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from rig import virtual
from rig.hooks.model_tensors import ModelTensors, is_readable, keeps_statistics
from rig.hooks.recorder import paused
from rig.replay.copies import Snapshot
from rig.sparse.fingerprints import fingerprint
from rig.sparse.layouts import coalesced, parts
from rig.training.randomness import State
from rig.training.setup import Training

_GLANCE = 1 << 14  # entries of a tensor that are read to tell whether the ranks hold the same


@dataclass
class RankSummary:
    global_state: State
    state: str = ""  # a digest of the workload, the model and the optimizers before the step
    model_tensors: dict[str, str] = field(default_factory=dict)
    carried: dict[str, str] = field(default_factory=dict)  # gradients that earlier steps left
    losses: list[float] = field(default_factory=list)
    backward: dict[str, str] = field(default_factory=dict)
    applied: dict[str, str] = field(default_factory=dict)
    joined: bool = False

    def describe_start(self, training: Training, snapshot: Snapshot) -> None:
        with virtual.suspended():
            glances = {id(tensor): _glance(tensor) for tensor in snapshot.tensors}
            self.state = xxhash.xxh3_64_hexdigest(snapshot.structure + "".join(glances.values()).encode())
            for named in ModelTensors().add(training.model):
                if not keeps_statistics(named.module, named.name):
                    self.model_tensors[named.name] = glances.get(id(named.tensor), "")
            self.carried = {name: glances.get(id(tensor.grad), "") for name, tensor in training.trained.items()}


class Post:
    """Carries testimonies to rank 0. A sender goes on at once, as it would in a run without references."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._unread = group, 0
        self._under_way: list[tuple[Tensor, dist.Work | None]] = []

    def send(self, told: RankSummary) -> None:
        with paused(), virtual.suspended():
            payload = torch.frombuffer(bytearray(pickle.dumps(told)), dtype=torch.uint8)
            earlier, pieces = self._under_way, (torch.tensor([len(payload)], device="cpu"), payload)
            self._under_way = [(part, dist.isend(part, 0, self._group)) for part in pieces]
            _wait(earlier)

    def skip(self) -> None:
        self._unread += 1

    def receive(self) -> list[RankSummary]:
        """Those of the other ranks, for this step."""
        with paused(), virtual.suspended():
            rounds, self._unread = self._unread + 1, 0
            return [[self._receive(rank) for _ in range(rounds)][-1] for rank in range(1, self._group.size())]

    def _receive(self, rank: int) -> RankSummary:
        dist.recv(size := torch.tensor([0], device="cpu"), rank, self._group)
        dist.recv(payload := torch.empty(int(size), dtype=torch.uint8, device="cpu"), rank, self._group)
        told: RankSummary = pickle.loads(payload.numpy().tobytes())
        return told


def _wait(sent: list[tuple[Tensor, dist.Work | None]]) -> None:
    for _, work in sent:
        if work is not None:
            work.wait()


def gradient_prints(trained: dict[str, Tensor], names: Sequence[str]) -> dict[str, str]:
    with virtual.suspended():
        gradients = {name: trained[name].grad for name in names}
        return {
            name: fingerprint(coalesced(each)) if each is not None and is_readable(each) else ""
            for name, each in gradients.items()
        }


def disputed(rank_summaries: Sequence[RankSummary], part: Callable[[RankSummary], dict[str, str]]) -> list[str]:
    """The names on which the ranks do not all agree."""
    told = [part(each) for each in rank_summaries]
    return [name for name in {key: None for each in told for key in each} if len({each.get(name) for each in told}) > 1]


def _glance(tensor: Tensor) -> str:
    return fingerprint(*(part.reshape(-1)[:: max(1, part.numel() // _GLANCE)] for part in parts(tensor)))
