"""Cuts a process off from the other ranks, so that a reference run can neither wait for them nor disturb them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from rig.patching import Patches

_PREFIXES = (
    "all",
    "_all",
    "barrier",
    "monitored_",
    "broadcast",
    "gather",
    "scatter",
    "reduce",
    "_reduce",
    "send",
    "recv",
)
_COLLECTIVES = [name for name in vars(dist.ProcessGroup) if name.startswith(_PREFIXES)]


class NeedsPeers(BaseException):
    """The code asked for another rank. No `except Exception` of the user's can swallow it."""


def lone_rank(rank: int, ranks: int) -> dist.ProcessGroup:
    """A group that knows its rank and size, and has no connections."""
    return dist.ProcessGroup(dist.HashStore(), rank, ranks)  # type: ignore[attr-defined]


@contextmanager
def isolated(group: dist.ProcessGroup | None, allowed: Callable[[], bool]) -> Iterator[None]:
    """Make `group` the whole world. Collectives work only in a world of one, and only while `allowed()`."""
    if group is None:
        yield
        return

    def guarded(original: Callable[..., Any]) -> Callable[..., Any]:
        def collective(on: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if on is not group or group.size() > 1 or not allowed():
                raise NeedsPeers
            return original(on, *args, **kwargs)

        return collective

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise NeedsPeers

    with Patches() as stack:
        for name in _COLLECTIVES:
            stack.decorate(dist.ProcessGroup, name, guarded)
        stack.set(DistributedDataParallel, "forward", refuse)  # its reducer does not go through Python
        stack.rebind(c10d, _new_process_group_helper=refuse)
        stack.callback(setattr, c10d._world, "default_pg", c10d._world.default_pg)
        c10d._world.default_pg = group
        if group.size() == 1:
            stack.rebind(dist, is_initialized=lambda: False)
        else:
            c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}
            stack.callback(c10d._world.pg_group_ranks.pop, group)
        for name, value in (("RANK", group.rank()), ("WORLD_SIZE", group.size())):
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ[name])
                os.environ[name] = str(value)
        yield
