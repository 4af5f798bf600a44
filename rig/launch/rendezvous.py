"""How the processes of an outside launch agree on one run, through a folder that all of them see.

Rank 0 posts a call, the others answer it, and rank 0 posts its decision. Each message quotes a random word of the one
before, so what an earlier launch left behind is never taken for an answer.
"""

import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash
from msgspec import Struct

from rig.errors import CannotStart, UsageError
from rig.launch import notices
from rig.launch.outside import LaunchInfo
from rig.launch.stopwatch import Stopwatch
from rig.report.wording import numbered
from rig.store.folder import encode, missing_folders, read_shared, remove_empty, write_atomically
from rig.store.records import Plan

T = TypeVar("T")

_POLL_SECONDS = 0.05
_QUIET_SECONDS = 20.0
_FAREWELL_SECONDS = 10.0


class Member(Struct, kw_only=True):
    word: str
    host: str
    agent: str | None
    call: str = ""
    terms: str = ""  # what must be the same on every rank
    refusal: str | None = None
    obstacle: str | None = None


class Decision(Struct, kw_only=True):
    words: list[str] = []
    folder: str = ""
    plan: Plan | None = None
    refusal: str | None = None
    obstacle: str | None = None


class Rendezvous:
    def __init__(self, place: LaunchInfo, out: Path | None, patience: float, interrupted: Callable[[], bool]) -> None:
        self._place, self._patience, self._interrupted = place, patience, interrupted
        key = place.launch if out else f"{place.launch} {place.address}"
        self._room = (out or Path("outputs").absolute()) / f".meeting-{xxhash.xxh3_64_hexdigest(key.encode())}"
        self._made = missing_folders(self._room.parent)
        self.me = Member(word=secrets.token_hex(8), host=socket.gethostname(), agent=place.agent)

    def gather(self) -> list[Member]:
        """On rank 0: every rank's answer."""
        members = {0: self.me}

        def missing() -> list[int]:
            return [rank for rank in range(self._place.ranks) if rank not in members]

        self._post("call", self.me.word.encode())
        for _ in self._waiting(lambda: numbered("rank", missing())):
            for rank in missing():
                if (member := self._read(f"rank-{rank}", Member)) and member.call == self.me.word:
                    members[rank] = member
            if not missing():
                break
        return [members[rank] for rank in sorted(members)]

    def decide(self, members: list[Member], decision: Decision) -> None:
        """On rank 0: tell the others, and wait until they have heard."""
        decision.words = [member.word for member in members]
        self._post("decision", encode(decision))
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for rank in range(1, len(members)):
            while read_shared(self._room / f"rank-{rank}") and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 5)
        if not any(read_shared(self._room / f"rank-{rank}") for rank in range(1, len(members))):
            self.close()

    def attend(self) -> Decision:
        """On the other ranks."""
        name = f"rank-{self._place.rank}"
        for _ in self._waiting(lambda: "rank 0"):
            if (call := read_shared(self._room / "call").decode(errors="replace")) and call != self.me.call:
                self.me.call = call
                self._post(name, encode(self.me))
            if (decision := self._read("decision", Decision)) and self.me.word in decision.words:
                (self._room / name).unlink(missing_ok=True)
                return decision
        raise AssertionError

    def close(self) -> None:
        shutil.rmtree(self._room, ignore_errors=True)
        remove_empty(self._made)

    def _waiting(self, whom: Callable[[], str]) -> Iterator[None]:
        stopwatch, told = Stopwatch(), False
        advice = f"Every node must see the same {self._room.parent}: set `out` to a folder on a shared file system."
        while True:
            yield
            waited = stopwatch.read()
            if self._interrupted():
                raise CannotStart(f"It was interrupted while it waited for {whom()}.")
            if waited > self._patience:
                raise CannotStart(f"There was no sign of {whom()} for {self._patience:g} s. {advice}")
            if waited > _QUIET_SECONDS and not told and self._place.rank == 0:
                told = True
                notices.say(f"waiting for {whom()}. {advice}")
            time.sleep(_POLL_SECONDS)

    def _post(self, name: str, content: bytes) -> None:
        try:
            self._room.mkdir(parents=True, exist_ok=True)
            write_atomically(self._room / name, content)
        except OSError as error:
            remove_empty([self._room, *self._made])
            message = f"out: cannot write to {self._room.parent}: {error.strerror}. Choose another folder."
            raise UsageError(message) from None

    def _read(self, name: str, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode(read_shared(self._room / name), type=kind)
        except msgspec.DecodeError:
            return None
