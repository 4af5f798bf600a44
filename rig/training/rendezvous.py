"""The store through which a run's ranks find each other. No port is fixed, so two runs cannot meet on one."""

import socket
import time
from datetime import timedelta

from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from rig.journal.folder import read_shared, write_atomically
from rig.training.assignment import Assignment


def store(assignment: Assignment) -> Store | None:
    config, path = assignment.config, assignment.folder.rendezvous(assignment.attempt)
    if config.strategy != "ddp":
        return None
    if assignment.nodes == 1:  # nothing listens on the network
        return FileStore(str(path), config.ranks)
    # A FileStore needs locks, which many cluster file systems lack. The supervisor notices a stall first.
    patience = timedelta(seconds=min(config.timeout * 2 + 1800, 1e6))
    identity = f"{assignment.run_id}/{assignment.attempt}"
    if assignment.rank == 0:
        server = TCPStore(socket.gethostname(), 0, is_master=True, timeout=patience, wait_for_workers=False)
        server.set("run", identity)
        write_atomically(path, f"{socket.gethostname()} {server.port}".encode())
        return server
    while not (address := read_shared(path)):
        time.sleep(0.05)
    host, port = address.decode().split()
    client = TCPStore(host, int(port), timeout=patience)
    if not client.check(["run"]) or client.get("run").decode() != identity:
        raise ConnectionError(f"the store at {host}:{port} belongs to another run")
    return client
