"""`resume_world_size=N`: the first N ranks load the run's checkpoint and save it again, and all ranks load that.

So a checkpoint is loaded by fewer and by more ranks than saved it. Each time, rank 0 joins the shards, and compares
them with the run's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rig import devices
from rig.hooks.adapters import CLAIMS
from rig.hooks.model_tensors import ModelTensors
from rig.hooks.recorder import Recorder
from rig.patching import Patches
from rig.patterns import matches_any
from rig.replay import isolation
from rig.replay.pieces import CannotJoin, Pieces, join
from rig.replay.restart import InitialWorkload, Restarter
from rig.replay.saved_state import lost_fused_state
from rig.replay.unsharded import UnshardedSnapshot
from rig.sparse.fingerprints import fingerprint
from rig.store.measurements import RESHARDING, Resumed
from rig.training import checkpoints
from rig.training.setup import Setup, Training


@dataclass
class _Whole:
    training: Training
    fused_states: dict[str, Any]  # fingerprints


class Resharding:
    """Every rank makes the same calls."""

    def __init__(
        self, setup: Setup, run: Training, initial: InitialWorkload, group: dist.ProcessGroup, recorder: Recorder
    ) -> None:
        self._setup, self._run, self._group, self._recorder = setup, run, group, recorder
        self._restarter = Restarter(run, initial, group, recorder.phase)

    def compare(self, size: int) -> None:
        setup, ranks, small = self._setup, self._group.size(), None
        fewer = Setup(setup.config, replace(setup.rank_info, world_size=size))
        wanted = self._joined(self._run, setup)
        with TemporaryDirectory(prefix="rig-checkpoint-") as scratch:
            first, second = Path(mkdtemp(dir=scratch)), Path(mkdtemp(dir=scratch))
            self._restarter.save(first)
            with self._first_ranks(size) as included:
                if included:
                    small = self._restarted(fewer, first, saved_by=ranks)
                    small.workload.save(small.model, small.optimizers, small.schedulers, second)
            # What that load lost is also missing from the second checkpoint.
            if not self._largest(self._has_lost(wanted, self._joined(small, fewer), (ranks, size))):
                checkpoints.share(second, self._group)
                self._has_lost(wanted, self._joined(self._restarted(setup, second, size), setup), (size, ranks))

    def _restarted(self, setup: Setup, folder: Path, saved_by: int) -> Training:
        try:
            return self._restarter.restarted(setup, folder)
        except BaseException as error:  # torch's CheckpointException is no Exception
            error.add_note(f"The checkpoint was saved at world size {saved_by}, and loaded at {setup.rank_info.ranks}.")
            raise

    @contextmanager
    def _first_ranks(self, size: int) -> Iterator[bool]:
        group, included = dist.new_group(list(range(size))), self._group.rank() < size
        with Patches() as patches:
            if included:
                isolation.make_default(patches, group)
            yield included
        self._recorder.phase(f"waiting for the resume at world size {size}")
        # torch names a group by counting, and those ranks may have made more.
        c10d._world.group_count = self._largest(c10d._world.group_count)

    def _largest(self, own: int) -> int:
        with devices.current.suspended():
            dist.all_reduce(value := torch.tensor(int(own), device="cpu"), dist.ReduceOp.MAX, self._group)
            return int(value)

    def _joined(self, training: Training | None, setup: Setup) -> _Whole | None:
        """On rank 0, the state as one process would have it. A rank that takes no part gives `None`."""
        own: Pieces | str = {}
        try:
            if training is not None:
                training.name_tensors(ModelTensors(CLAIMS).add(training.model))
                snapshot = UnshardedSnapshot(training, (), setup.rank_info)
                own = snapshot.pieces
        except Exception as error:
            own = f"the workload, the model or an optimizer cannot be copied: {error}"
        gathered: list[Any] | None = None if self._group.rank() else [None] * self._group.size()
        with devices.current.suspended():
            dist.gather_object(own, gathered, 0, self._group)
        if gathered is None or training is None:
            return None
        try:
            for reason in (each for each in gathered if isinstance(each, str)):
                raise CannotJoin(reason)
            whole = join(gathered)
        except CannotJoin as reason:
            self._recorder.unchecked("step", RESHARDING, str(reason))
            return None
        with devices.current.suspended():
            states = {key: fingerprint(each) for key, each in whole.items() if key.rpartition(" ")[0] in training.fused}
        return _Whole(snapshot.unsharded(whole), states)

    def _has_lost(self, wanted: _Whole | None, found: _Whole | None, world_sizes: tuple[int, int]) -> bool:
        """Only what training is sure to read counts. The rest may belong to one rank, or depend on their number."""
        if wanted is None or found is None:
            return False
        differing, compared = self._restarter.lost(wanted.training, found.training, 0)
        states = [key for key, digest in wanted.fused_states.items() if found.fused_states.get(key) != digest]
        lost = [*differing.values(), *map(lost_fused_state, states)]
        lost = [each for each in lost if each.trained and not matches_any(each.name, self._run.workload.rank_local)]
        self._recorder.emit(Resumed(compared=compared + len(wanted.fused_states), lost=lost, world_sizes=world_sizes))
        return bool(lost)
