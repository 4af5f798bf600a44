"""`resume_world_size=N`: the first N ranks load the run's checkpoint and save it again, and all ranks load that.

So a checkpoint is loaded by fewer and by more ranks than saved it. Each time, rank 0 joins the shards, and compares
them with the run's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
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
from rig.replay.restart import Restarter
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
    def __init__(
        self, setup: Setup, run: Training, restarter: Restarter, group: dist.ProcessGroup, recorder: Recorder
    ) -> None:
        self._setup, self._run, self._restarter, self._group, self._recorder = setup, run, restarter, group, recorder

    def compare(self, folder: Path) -> list[Resumed]:
        """Every rank calls it, with the run's checkpoint in `folder`. Only rank 0 has results."""
        setup, restarter, ranks = self._setup, self._restarter, self._group.size()
        fewer = Setup(setup.config, replace(setup.rank_info, world_size=setup.config.resume_world_size or ranks))
        size, small = fewer.rank_info.world_size, None
        wanted = self._joined(self._run, setup)
        with TemporaryDirectory(prefix="rig-checkpoint-") as second:
            with self._first_ranks(size) as included:
                if included:
                    small = restarter.restarted(fewer, folder, f"the checkpoint of world size {ranks} at {size}")
                    self._recorder.phase(f"saving the checkpoint at world size {size}")
                    small.workload.save(small.model, small.optimizers, small.schedulers, Path(second))
            results = self._compared(wanted, self._joined(small, fewer), (ranks, size))
            checkpoints.share(Path(second), self._group)
            large = restarter.restarted(setup, Path(second), f"the checkpoint of world size {size} at {ranks}")
        grown = self._compared(wanted, self._joined(large, setup), (size, ranks))
        # What the first load lost is also missing from the second checkpoint.
        return results if any(each.lost for each in results) else results + grown

    @contextmanager
    def _first_ranks(self, size: int) -> Iterator[bool]:
        group, included = dist.new_group(list(range(size))), self._group.rank() < size
        with Patches() as patches:
            if included:
                isolation.make_default(patches, group)
            yield included
        self._recorder.phase(f"waiting for the resume at world size {size}")
        with devices.current.suspended():  # torch names a group by counting, and those ranks may have made more
            dist.all_reduce(made := torch.tensor(c10d._world.group_count), dist.ReduceOp.MAX, self._group)
        c10d._world.group_count = int(made)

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

    def _compared(self, wanted: _Whole | None, found: _Whole | None, world_sizes: tuple[int, int]) -> list[Resumed]:
        """Only what training is sure to read counts. The rest may belong to one rank, or depend on their number."""
        if wanted is None or found is None:
            return []
        differing, compared = self._restarter.lost(wanted.training, found.training, 0)
        states = [key for key, digest in wanted.fused_states.items() if found.fused_states.get(key) != digest]
        lost = [*differing.values(), *map(lost_fused_state, states)]
        lost = [each for each in lost if each.trained and not matches_any(each.name, self._run.workload.rank_local)]
        return [Resumed(compared=compared + len(wanted.fused_states), lost=lost, world_sizes=world_sizes)]
