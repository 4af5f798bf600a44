"""The summary of a step that each rank sends to rank 0. It has digests, and no tensors but the rank's shards."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from rig import devices
from rig.hooks.model_tensors import ModelTensors, is_readable, keeps_statistics
from rig.hooks.recorder import paused
from rig.replay.sharded_step import RankShards
from rig.replay.snapshot import Snapshot
from rig.sparse.fingerprints import fingerprint
from rig.sparse.layouts import coalesced, parts
from rig.training.randomness import State
from rig.training.setup import Training

_SAMPLE_SIZE = 1 << 14  # the entries of a tensor that are read to tell whether it differs by rank


@dataclass
class RankSummary:
    global_state: State
    state: str = ""  # a digest of the whole snapshot before the step
    model_tensors: dict[str, str] = field(default_factory=dict)
    accumulated: dict[str, str] = field(default_factory=dict)  # gradients from earlier steps
    losses: list[float] = field(default_factory=list)
    backward: dict[str, str] = field(default_factory=dict)
    applied: dict[str, str] = field(default_factory=dict)
    joined: bool = False
    shards: RankShards | None = None

    def describe_start(self, training: Training, snapshot: Snapshot) -> None:
        with devices.current.suspended():
            digests = {id(tensor): _sampled_digest(tensor) for tensor in snapshot.tensors}
            self.state = xxhash.xxh3_64_hexdigest(snapshot.structure + "".join(digests.values()).encode())
            for named in ModelTensors().add(training.model):
                if id(named.tensor) in digests and not keeps_statistics(named.module, named.name):
                    self.model_tensors[named.name] = digests[id(named.tensor)]
            self.accumulated = {name: digests.get(id(tensor.grad), "") for name, tensor in training.trained.items()}


class SummaryChannel:
    """Sends summaries to rank 0. The sender does not wait, so it runs on as it would without references."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.skipped = 0  # the steps whose summaries rank 0 has not read
        self._pending: list[tuple[Tensor, dist.Work | None]] = []

    def send(self, summary: RankSummary) -> None:
        with paused(), devices.current.suspended():
            payload = torch.frombuffer(bytearray(pickle.dumps(summary)), dtype=torch.uint8)
            earlier, pieces = self._pending, (torch.tensor([len(payload)], device="cpu"), payload)
            self._pending = [(piece, dist.isend(piece, 0, self._group)) for piece in pieces]
            for _, work in earlier:
                if work is not None:
                    work.wait()

    def receive(self) -> list[RankSummary]:
        """The other ranks' summaries of this step."""
        with paused(), devices.current.suspended():
            steps, self.skipped = self.skipped + 1, 0
            ranks = range(1, self._group.size())
            return [pickle.loads([self._receive(rank) for _ in range(steps)][-1]) for rank in ranks]

    def _receive(self, rank: int) -> bytes:
        dist.recv(size := torch.tensor([0], device="cpu"), rank, self._group)
        dist.recv(payload := torch.empty(int(size), dtype=torch.uint8, device="cpu"), rank, self._group)
        return payload.numpy().tobytes()


def gradient_digests(trained: dict[str, Tensor], names: Iterable[str]) -> dict[str, str]:
    with devices.current.suspended():
        found = {name: trained[name].grad for name in names}
        return {
            name: fingerprint(coalesced(g)) if g is not None and is_readable(g) else "" for name, g in found.items()
        }


def differing_by_rank(digests: Iterable[dict[str, str]]) -> list[str]:
    ranks = list(digests)
    names = dict.fromkeys(name for rank in ranks for name in rank)
    return [name for name in names if len({rank.get(name) for rank in ranks}) > 1]


def _sampled_digest(tensor: Tensor) -> str:
    return fingerprint(*(part.reshape(-1)[:: max(1, part.numel() // _SAMPLE_SIZE)] for part in parts(tensor)))
