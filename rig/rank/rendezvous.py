"""The store through which a run's ranks find each other. No port is fixed, so two runs cannot collide."""

import socket
import time
from contextlib import suppress
from datetime import timedelta

from torch.distributed import DistStoreError, FileStore, Store, TCPStore  # type: ignore[attr-defined]

from rig.rank.spec import RankSpec
from rig.store.folder import read_shared, write_atomically

_LOOPBACK = "127.0.0.1"


def open_store(spec: RankSpec, timeout: float, *, one_node: bool) -> Store:
    # The file is the store itself, or else holds the address at which rank 0 serves it.
    path, identity = spec.run_folder.rendezvous(spec.attempt), f"{spec.run_id}/{spec.attempt}"
    # A FileStore needs locks, which many cluster file systems lack. Where it works it is preferred, since a TCPStore
    # asks DNS for the name of ::ffff:127.0.0.1, and waits for the answer.
    if one_node:
        with suppress(DistStoreError):
            return FileStore(str(path), spec.ranks)
    limit = timedelta(seconds=min(timeout * 2 + 1800, 1e6))  # the supervisor notices a stall first
    if spec.rank == 0:
        host = _LOOPBACK if one_node else socket.gethostname()
        server = _serve_on_loopback(limit) if one_node else _serve(host, 0, limit)
        server.set("run", identity)
        write_atomically(path, f"{host} {server.port}".encode())
        return server
    while not (address := read_shared(path)):
        time.sleep(0.05)
    host, port = address.decode().split()
    client = TCPStore(host, int(port), timeout=limit)
    if not client.check(["run"]) or client.get("run").decode() != identity:
        raise ConnectionError(f"the store at {host}:{port} belongs to another run")
    return client


def _serve_on_loopback(limit: timedelta) -> TCPStore:
    """A TCPStore listens on every address, whatever host it is given, unless it is handed a bound socket."""
    listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
    return _serve(_LOOPBACK, listener.getsockname()[1], limit, listener.detach())


def _serve(host: str, port: int, limit: timedelta, listener: int | None = None) -> TCPStore:
    return TCPStore(host, port, is_master=True, timeout=limit, wait_for_workers=False, master_listen_fd=listener)
