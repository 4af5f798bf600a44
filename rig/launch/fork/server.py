"""A process that has torch loaded and CUDA untouched, and forks a fresh child for each job.

multiprocessing's fork server is not suitable: its children import `__main__` again, and outlive a killed parent.
"""

import atexit
import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from rig.launch import process_tree
from rig.launch.fork.jobs import Job, carrier

# Every optimizer imports torch._dynamo, which takes as long as torch itself.
_PRELOADED = ("torch", "torch._dynamo", "rig.rank.main")


def serve(descriptor: int) -> NoReturn:
    """Import what jobs need, then run them."""
    gc.disable()  # collections find next to nothing during an import, and slow it down
    for name in _PRELOADED:
        importlib.import_module(name)
    from rig import virtual

    with contextlib.suppress(virtual.UnsupportedTorch):  # a job that needs virtual GPUs raises it again
        virtual.self_test()
    answer_jobs(descriptor)


def answer_jobs(descriptor: int) -> NoReturn:
    """Fork each job. Send its process id, and later its exit status. Exit when the client disconnects.

    A job that has loaded more than this server may call it too, and so become a server itself.
    """
    client = Connection(descriptor)
    process_tree.adopt_orphans()  # so that this server can end the processes that a job leaves running
    gc.freeze()  # a collection in a child would copy every page that it reads
    gc.enable()
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    jobs: set[int] = set()
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                ready = wait([client, woken])
                if woken in ready:
                    woken.recv(4096)
                    for pid, status in _reap(jobs):
                        client.send(("ended", pid, status))
                if client in ready:
                    _answer(client, jobs, (woken, waker))
    except Exception:
        traceback.print_exc()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it twice, and to a server that is ending anyway
        signal.set_wakeup_fd(-1)
        process_tree.end_children()
        os._exit(0)


def _answer(client: Connection, jobs: set[int], private: tuple[socket.socket, ...]) -> None:
    request = client.recv()
    if not isinstance(request, Job):
        pid, number = request
        if pid in jobs:  # not yet reaped, so the id is still this job's
            os.kill(pid, number)
        return
    server, streams = os.getpid(), [] if request.log else _receive_streams(client)
    if pid := os.fork():
        for descriptor in streams:
            os.close(descriptor)
        jobs.add(pid)
        client.send(("started", pid, 0))
        return
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        client.close()
        for each in private:
            each.close()
        _detach(server)
        _redirect(request, streams)
        status = _run(request)
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        # No teardown of the interpreter: gloo's threads can abort in it.
        os._exit(status)


def _detach(server: int) -> None:
    os.setsid()
    process_tree.die_with_parent()
    if os.getppid() != server:
        os._exit(1)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


def _receive_streams(client: Connection) -> list[int]:
    with carrier(client.fileno()) as handle:
        return socket.recv_fds(handle, 1, 3)[1]


def _redirect(job: Job, streams: list[int]) -> None:
    targets = dict(enumerate(streams))
    if job.log:
        targets[1] = targets[2] = os.open(job.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for number, target in targets.items():
        os.dup2(target, number)
    for target in set(targets.values()):
        os.close(target)


def _run(job: Job) -> int:
    os.chdir(job.folder)
    os.environ.clear()
    os.environ.update(job.environment)
    sys.path[:], sys.argv[:] = job.path, job.argv
    importlib.invalidate_caches()
    atexit._clear()
    try:
        function, arguments = pickle.loads(job.call)
        module, _, name = function.rpartition(":")
        return int(getattr(importlib.import_module(module), name)(*arguments))
    finally:
        atexit._run_exitfuncs()


def _reap(jobs: set[int]) -> list[tuple[int, int]]:
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = child
            if pid in jobs:
                jobs.remove(pid)
                ended.append((pid, os.waitstatus_to_exitcode(status)))
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)  # its data loaders; a group's id is not reused while it has members
    if ended and not jobs:
        process_tree.end_children()
    return ended
