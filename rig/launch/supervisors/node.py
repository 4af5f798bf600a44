"""Lets one supervisor of each node, its speaker, use the shared folder for all of them.

The others send it their status over a local socket, and get what it has read. A supervisor that does not hear the
speaker reads the folder itself. If the speaker does not hear one of them, each keeps a heartbeat of its own.
"""

import contextlib
import math
import os
import socket
import struct
import threading
from multiprocessing.connection import wait
from typing import cast

import msgspec
from msgspec import Struct, structs

from rig.launch.rendezvous import Nodes
from rig.launch.stopwatch import Stopwatch
from rig.launch.supervisors import heartbeats
from rig.launch.supervisors.heartbeats import Heartbeat, Peers
from rig.store.folder import read_shared, stat_shared
from rig.store.records import Cause
from rig.store.run import StoredRun

READ_SECONDS = 2.0  # between two reads of the request to stop, while the ranks train
_URGENT_BEAT_SECONDS = 0.5
_SEND_SECONDS = 0.25
_UNHEARD_SECONDS = 3.0
_MOST_BYTES = 1024
_CREDENTIALS = struct.Struct("iII")  # the sender's process, user and group


class Status(Struct, frozen=True):
    """Of one rank."""

    idle: bool = False  # for so long that another node may have been killed
    stalled: bool = False
    ending: bool = False  # it has ended or will soon be stopped, so news must arrive quickly
    done: bool = False  # its supervisor only waits for the verdict
    stop: Cause | None = None


class News(Struct, frozen=True):
    stop: Cause | None = None
    judged: bool = False  # rank 0's supervisor has finished
    leader_silence: float = 0.0  # measured only while a rank of this node is idle or ending
    one_heartbeat: bool = False  # the speaker's counts for the whole node


class _Message(Struct):
    token: str
    rank: int
    status: Status
    news: News


def urgent_seconds(nodes: int) -> float:
    """Between two reads of the shared folder as a job ends."""
    return min(0.5, max(0.03, nodes / 100))


class NodeLink:
    """One supervisor's end. Only its thread uses the shared folder, so `news` and `update` never block."""

    def __init__(self, run: StoredRun, rank: int, nodes: Nodes) -> None:
        self._run, self._rank, self._nodes = run, rank, nodes
        self._speaker = nodes.speakers[rank]
        members = [each for each, speaker in enumerate(nodes.speakers) if speaker == rank and each != rank]
        self._partners = members if rank == self._speaker else [self._speaker]
        self._heard: dict[int, tuple[float, _Message]] = {}
        self._status, self.news = Status(), News()
        self._sent: _Message | None = None
        self._sent_at = self._read_at = -math.inf
        self._stopwatch, self._leader = Stopwatch(), Peers(run, nodes.speakers, [0] if rank else [])
        self._own = Heartbeat(run.rank(rank).heartbeat)
        self._shared = Heartbeat(run.folder.node(run.plan.attempt, rank))
        with contextlib.suppress(OSError):
            run.rank(rank).path.mkdir(parents=True, exist_ok=True)
        self._own.beat(False, 0.0, 0.0)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        with contextlib.suppress(OSError):  # it then hears nobody, and uses the shared folder itself
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self._socket.bind(nodes.address(rank))
        self._socket.setblocking(False)
        self._closed = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def update(self, status: Status) -> None:
        if status != self._status:
            self._status = status
            self._send(b"", self._rank)  # wakes the thread

    def finish(self) -> None:
        """Record that this supervisor has nothing more to write."""
        self._own.end(self._run.rank(self._rank).done)

    def close(self) -> None:
        self._closed = True
        self._send(b"", self._rank)
        self._thread.join()
        self._socket.close()

    def _serve(self) -> None:
        while not self._closed:
            self._receive()
            self._exchange(self._stopwatch.read())
        if self._rank == 0:
            self._publish(structs.replace(self.news, judged=True), self._stopwatch.read())

    def _receive(self) -> None:
        seconds = urgent_seconds(self._run.plan.nodes) if self._is_ending() else _SEND_SECONDS
        wait([self._socket], min(seconds, _SEND_SECONDS))
        with contextlib.suppress(BlockingIOError):
            while True:
                content, senders, *_ = self._socket.recvmsg(_MOST_BYTES, socket.CMSG_LEN(_CREDENTIALS.size))
                # Any user of the node can send to an abstract socket, or take the name of one and so learn the token.
                if [_CREDENTIALS.unpack(each)[1] for *_, each in senders] != [os.getuid()]:
                    continue
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                    message = msgspec.json.decode(content, type=_Message)
                    if message.token == self._nodes.token and message.rank in self._partners:
                        self._heard[message.rank] = self._stopwatch.read(), message

    def _exchange(self, now: float) -> None:
        present = self._present(now)
        if self._rank == self._speaker:
            statuses = [self._status, *(message.status for message in present)]
            news = structs.replace(self._read(statuses, now), one_heartbeat=len(present) == len(self._partners))
        else:
            statuses = [self._status]
            news = present[0].news if present else structs.replace(self._read(statuses, now), one_heartbeat=False)
        self._publish(structs.replace(news, stop=self.news.stop or news.stop), now)
        period = _URGENT_BEAT_SECONDS if self._is_ending() else heartbeats.BEAT_SECONDS
        if not news.one_heartbeat:
            self._own.beat(self._status.stalled, now, period)
        elif self._rank == self._speaker:
            self._shared.beat(all(status.stalled for status in statuses), now, period)

    def _present(self, now: float) -> list[_Message]:
        return [message for at, message in self._heard.values() if now - at <= _UNHEARD_SECONDS]

    def _is_ending(self) -> bool:
        others = (message.status.ending for _, message in self._heard.values() if self._rank == self._speaker)
        return bool(self._status.ending or self.news.stop or any(others))

    def _read(self, statuses: list[Status], now: float) -> News:
        news, ending = self.news, self._is_ending()
        stop = news.stop or next((status.stop for status in statuses if status.stop), None)
        if now - self._read_at < (urgent_seconds(self._run.plan.nodes) if ending else READ_SECONDS):
            return structs.replace(news, stop=stop)
        self._read_at, folder, attempt = now, self._run.folder, self._run.plan.attempt
        stop = stop or cast(Cause, read_shared(folder.stop(attempt)).decode()) or None
        judged = news.judged
        if self._rank and not judged and any(status.done for status in statuses):
            judged = bool(stat_shared(folder.judged(attempt)) or stat_shared(self._run.rank(0).done))
        if ending or any(status.idle for status in statuses):
            self._leader.look(now, _URGENT_BEAT_SECONDS)
        else:
            self._leader.forget()
        return News(stop, judged, self._leader.silence(0))

    def _publish(self, news: News, now: float) -> None:
        """The others get the news first, since this process may exit as soon as it has it."""
        message = _Message(self._nodes.token, self._rank, self._status, news)
        if message != self._sent or now - self._sent_at >= _SEND_SECONDS:
            self._sent, self._sent_at, content = message, now, msgspec.json.encode(message)
            for partner in self._partners:
                self._send(content, partner)
        self.news = news

    def _send(self, content: bytes, rank: int) -> None:
        try:
            self._socket.sendto(content, self._nodes.address(rank))
        except ConnectionRefusedError:  # its process has ended, or has yet to start
            self._heard.pop(rank, None)
        except OSError:  # its queue is full, and the message will be sent again
            pass
