"""The store through which a run's ranks find each other. No port is fixed, so two runs cannot meet on one."""

import socket
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from torch.distributed import DistStoreError, FileStore, Store, TCPStore  # type: ignore[attr-defined]

from rig.rank.assignment import Assignment
from rig.store.folder import read_shared, write_atomically

_LOOPBACK = "127.0.0.1"


def store(assignment: Assignment) -> Store | None:
    config = assignment.config
    if config.strategy != "ddp":
        return None
    path, identity = assignment.folder.rendezvous(assignment.attempt), f"{assignment.run_id}/{assignment.attempt}"
    return open_store(path, identity, assignment.rank, config.ranks, config.timeout, one_node=assignment.nodes == 1)


def open_store(path: Path, identity: str, rank: int, ranks: int, timeout: float, *, one_node: bool) -> Store:
    """`path` is the store itself, or else holds the address at which rank 0 serves it."""
    # A FileStore needs locks, which many cluster file systems lack. Where it works it is preferred, since a TCPStore
    # asks DNS for the name of ::ffff:127.0.0.1, and waits for the answer.
    if one_node:
        with suppress(DistStoreError):
            return FileStore(str(path), ranks)
    patience = timedelta(seconds=min(timeout * 2 + 1800, 1e6))  # the supervisor notices a stall first
    if rank == 0:
        host = _LOOPBACK if one_node else socket.gethostname()
        server = _serve_on_loopback(patience) if one_node else _serve(host, 0, patience)
        server.set("run", identity)
        write_atomically(path, f"{host} {server.port}".encode())
        return server
    while not (address := read_shared(path)):
        time.sleep(0.05)
    host, port = address.decode().split()
    client = TCPStore(host, int(port), timeout=patience)
    if not client.check(["run"]) or client.get("run").decode() != identity:
        raise ConnectionError(f"the store at {host}:{port} belongs to another run")
    return client


def _serve_on_loopback(patience: timedelta) -> TCPStore:
    """A TCPStore listens on every address, whatever host it is given, unless it is handed a bound socket."""
    listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
    return _serve(_LOOPBACK, listener.getsockname()[1], patience, listener.detach())


def _serve(host: str, port: int, patience: timedelta, listener: int | None = None) -> TCPStore:
    return TCPStore(host, port, is_master=True, timeout=patience, wait_for_workers=False, master_listen_fd=listener)
