"""Notices the default process group, and asks torch's Flight Recorder what the rank is waiting for."""

import inspect
import json
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import TCPStore, distributed_c10d  # type: ignore[attr-defined]

from rig import devices
from rig.hooks import activities, capture
from rig.hooks.recorder import Recorder, around
from rig.patching import Function, Patches, forget_own_frames
from rig.store.events import MEETING, Collective, Connected


def install(patches: Patches, recorder: Recorder, on_group: Callable[[int, int], None]) -> None:
    """`on_group` gets the rank and the number of ranks, even while the hooks are paused."""

    def create(original: Function, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if default := (not given["global_ranks_in_group"] and given["group_rank"] >= 0):
            on_group(given["group_rank"], given["group_size"])
            recorder.tell(Connected(backend=backend_name(given["backend"])))
            recorder.phase(MEETING)
        created = original(*args, **kwargs)
        if default:
            recorder.phase("init_process_group")
        return created

    def rendezvous(original: Function, url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Iterator[Any]:
        """A rank waits here until all the others have started."""
        try:
            results = original(url, rank, world_size, **kwargs)
            if place := _rank_and_size(url, rank, world_size):
                on_group(*place)
            recorder.phase(MEETING)
            first = next(results)
        except BaseException as error:
            forget_own_frames(error)
            raise
        yield first
        yield from results

    patches.wrap(distributed_c10d, "_new_process_group_helper", create)
    patches.wrap(distributed_c10d, "rendezvous", rendezvous)


def backend_name(backend: str) -> str:
    """After a bare `init_process_group()`, torch calls it "undefined", and sets up the accelerator's alone."""
    if backend != dist.Backend.UNDEFINED:
        return str(backend)
    return ",".join(dist.BackendConfig(dist.Backend(backend)).get_device_backend_map().values())


def _rank_and_size(url: str, rank: int, ranks: int) -> tuple[int, int] | None:
    if url == "env://":
        with suppress(KeyError, ValueError):
            rank = rank if rank >= 0 else int(os.environ["RANK"])
            ranks = ranks if ranks >= 0 else int(os.environ["WORLD_SIZE"])
    return (rank, ranks) if 0 <= rank < ranks else None


def serve_store_on(patches: Patches, listener: int) -> None:
    """By default, rank 0's store would listen on every interface, on a port that another job could take first."""
    os.set_inheritable(listener, False)
    with socket.socket(fileno=os.dup(listener)) as bound:  # the script may have set another MASTER_PORT by now
        unused = {bound.getsockname()[1]: listener}

    def create(original: Function, hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        if port in unused:  # torch's own store then shares this one's server, which lives until it does
            _server = TCPStore(
                hostname,
                port,
                is_master=True,
                wait_for_workers=False,
                multi_tenant=True,
                master_listen_fd=unused.pop(port),
            )
        return original(hostname, port, *args, **kwargs)

    around(patches, sys.modules["torch.distributed.rendezvous"], "_create_c10d_store", create)


def latest_collective() -> Collective | None:
    """The oldest collective that is pending, or else the last that ended. It may set this thread's device."""
    entries = _entries("_dump_fr_trace_json") + _nccl_entries()
    if not entries:
        return None
    entries.sort(key=lambda entry: entry["time_created_ns"])
    pending = [entry for entry in entries if not entry["retired"] and entry["state"] != "completed"]
    entry = pending[0] if pending else entries[-1]
    backend, _, name = entry["profiling_name"].partition(":")
    issued = entry["time_created_ns"] / 1e9
    return Collective(
        name=name.partition(" ")[0],
        number=entry["collective_seq_id"],
        group=str(entry["process_group"][0]),
        sizes=entry["input_sizes"][:4],
        pending=bool(pending),
        backend=backend,
        during=activities.at(issued),
        deadline=issued + entry["timeout_ms"] / 1e3,
    )


def _nccl_entries() -> list[dict[str, Any]]:
    """The dump queries CUDA events. That fails a capture, and on a thread with no device makes a context on GPU 0."""
    if devices.current.emulated or not torch.cuda.is_initialized():
        return []
    with capture.lock:
        in_use = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))  # type: ignore[attr-defined]
        if capture.graphs or (device := next(in_use, None)) is None:
            return []
        torch.cuda.set_device(device)
        return _entries("_dump_nccl_trace_json")


def _entries(name: str) -> list[dict[str, Any]]:
    dump = getattr(torch._C._distributed_c10d, name, None)
    return [] if dump is None else list(json.loads(dump(True, False)).get("entries", []))
