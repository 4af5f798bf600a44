"""Disconnects a process from the other ranks, so that a reference can neither wait for them nor disturb them."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from rig.patching import Patches

_COLLECTIVE = re.compile("_?all|_?reduce|barrier|monitored_|broadcast|gather|scatter|send|recv")


class NeedsPeers(BaseException):
    """The code tried to communicate with another rank. The user's `except Exception` cannot catch it."""


def unconnected_group(rank: int, ranks: int) -> dist.ProcessGroup:
    return dist.ProcessGroup(dist.HashStore(), rank, ranks)  # type: ignore[attr-defined]


@contextmanager
def isolated(group: dist.ProcessGroup | None, allowed: Callable[[], bool]) -> Iterator[None]:
    """Make `group` the default group. Collectives work only if it has one rank, and only while `allowed()`."""
    if group is None:
        yield
        return

    def collective(original: Callable[..., Any], on: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if on is not group or group.size() > 1 or not allowed():
            raise NeedsPeers
        return original(on, *args, **kwargs)

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise NeedsPeers

    with Patches() as patches:
        for name in filter(_COLLECTIVE.match, list(vars(dist.ProcessGroup))):
            patches.wrap(dist.ProcessGroup, name, collective)
        patches.set(DistributedDataParallel, "forward", refuse)  # its reducer does not go through Python
        patches.rebind(c10d, _new_process_group_helper=refuse)
        make_default(patches, group)
        if group.size() == 1:
            patches.rebind(dist, is_initialized=lambda: False)
        else:
            c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}
            patches.callback(c10d._world.pg_group_ranks.pop, group)
        yield


def make_default(patches: Patches, group: dist.ProcessGroup) -> None:
    """Let the process appear to have been launched as a rank of `group`."""
    patches.callback(setattr, c10d._world, "default_pg", c10d._world.default_pg)
    c10d._world.default_pg = group
    local = min(group.size(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    for name, value in (("RANK", group.rank()), ("WORLD_SIZE", group.size()), ("LOCAL_WORLD_SIZE", local)):
        if name in os.environ:
            patches.callback(os.environ.__setitem__, name, os.environ[name])
            os.environ[name] = str(value)
