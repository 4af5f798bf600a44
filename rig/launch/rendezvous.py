"""Lets the processes of an outside torchrun or srun agree on one run, through a folder that all of them see.

Rank 0 writes a nonce, the others reply, and rank 0 writes its decision. Each message quotes the nonce of the one
before it, so a file from an earlier launch is never taken for a reply.
"""

import hashlib
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from rig.errors import CannotStart, UsageError
from rig.launch import attempts, interrupts, notices
from rig.launch.backend import Backend
from rig.launch.outside import LaunchInfo
from rig.launch.stopwatch import Stopwatch
from rig.report.wording import numbered
from rig.store.folder import (
    RENDEZVOUS_PREFIX,
    RunFolder,
    encode,
    missing_folders,
    read_shared,
    remove_empty,
    write_atomically,
)
from rig.store.records import Plan
from rig.store.run import StoredRun

T = TypeVar("T")

LEAST_TIMEOUT_SECONDS = 300.0  # a node's first import from a network file system can be slow
_POLL_SECONDS = 0.05
_QUIET_SECONDS = 20.0
_ACKNOWLEDGE_SECONDS = 10.0


@dataclass(frozen=True)
class Nodes:
    """Which processes share a node, and how they reach each other there."""

    speakers: list[int]
    """For each rank, the first rank of its node."""
    token: str
    """It tells this launch's messages and sockets from those of another."""

    def address(self, rank: int) -> str:
        return f"\0rig-{hashlib.sha256(self.token.encode()).hexdigest()[:16]}-{rank}"


class _Member(Struct, kw_only=True):
    nonce: str
    host: str
    agent: str | None
    settings: str
    usage_error: str | None
    obstacle: str | None  # why it cannot start, although its input is valid
    reply_to: str = ""


class _Decision(Struct, kw_only=True):
    nonces: list[str] = []
    speakers: list[int] = []
    folder: str = ""
    plan: Plan | None = None
    usage_error: str | None = None
    obstacle: str | None = None


def join(backend: Backend, launch: LaunchInfo) -> tuple[StoredRun, Nodes, str | None]:
    """Returns rank 0's run, and the reason if its ranks cannot start. Raises CannotStart if rank 0 is absent."""
    rendezvous = _Rendezvous(backend, launch)
    decision = rendezvous.follow() if launch.rank else rendezvous.lead()
    if decision.plan is None:
        raise UsageError(decision.usage_error)
    run = StoredRun(RunFolder(Path(decision.folder)), decision.plan)
    return run, Nodes(decision.speakers, decision.nonces[0]), decision.obstacle


class _Rendezvous:
    def __init__(self, backend: Backend, launch: LaunchInfo) -> None:
        self._backend, self._launch = backend, launch
        if backend.out is None or backend.out_differs:
            parent, key = Path("outputs").absolute(), f"{launch.launch} {launch.address}"
        else:
            parent, key = backend.folder.path, launch.launch
        self._path = parent / f"{RENDEZVOUS_PREFIX}{xxhash.xxh3_64_hexdigest(key.encode())}"
        self._made = missing_folders(parent)
        self._me = _Member(
            nonce=secrets.token_hex(8),
            host=socket.gethostname(),
            agent=launch.agent,
            settings=backend.shared_settings,
            usage_error=str(backend.problem) if isinstance(backend.problem, UsageError) else None,
            obstacle=str(backend.problem) if isinstance(backend.problem, CannotStart) else None,
        )

    def lead(self) -> _Decision:
        try:
            members = self._gather()
            obstacle = next((f"Rank {n}: {each.obstacle}" for n, each in enumerate(members) if each.obstacle), None)
        except CannotStart as error:
            members, obstacle = [self._me], str(error)
        try:
            decision = self._claim(members, obstacle)
        except UsageError as error:
            decision = _Decision(usage_error=str(error))
        first: dict[str, int] = {}
        speakers = [first.setdefault(member.host, rank) for rank, member in enumerate(members)]
        decision = replace(decision, nonces=[member.nonce for member in members], speakers=speakers)
        self._write("decision", encode(decision))
        # Each rank deletes its reply once it has read the decision.
        replies = [self._path / f"rank-{rank}" for rank in range(1, len(members))]
        deadline = time.monotonic() + _ACKNOWLEDGE_SECONDS
        while (replies := list(filter(read_shared, replies))) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 5)
        if not replies:
            shutil.rmtree(self._path, ignore_errors=True)
            remove_empty(self._made)
        return decision

    def follow(self) -> _Decision:
        name = f"rank-{self._launch.rank}"
        for _ in self._polling(lambda: "rank 0"):
            if (nonce := read_shared(self._path / "call").decode(errors="replace")) and nonce != self._me.reply_to:
                self._me.reply_to = nonce
                self._write(name, encode(self._me))
            if (decision := self._read("decision", _Decision)) and self._me.nonce in decision.nonces:
                (self._path / name).unlink(missing_ok=True)
                return decision
        raise AssertionError

    def _gather(self) -> list[_Member]:
        members, missing = {0: self._me}, list(range(1, self._launch.ranks))
        self._write("call", self._me.nonce.encode())
        for _ in self._polling(lambda: numbered("rank", missing)):
            for rank in missing:
                if (member := self._read(f"rank-{rank}", _Member)) and member.reply_to == self._me.nonce:
                    members[rank] = member
            if not (missing := [rank for rank in missing if rank not in members]):
                break
        return [members[rank] for rank in sorted(members)]

    def _claim(self, members: list[_Member], obstacle: str | None) -> _Decision:
        if usage_error := next((member.usage_error for member in members if member.usage_error), None):
            raise UsageError(usage_error)
        if obstacle is None:
            _require_same_settings(members)
        backend, agents = self._backend, sorted({member.agent for member in members if member.agent})
        plan = replace(backend.plan, nodes=len({member.host for member in members}), agents=agents)
        plan = attempts.begin(backend.folder, plan, backend.on_claim, backend.checks)
        return _Decision(folder=str(backend.folder.path), plan=plan, obstacle=obstacle)

    def _polling(self, whom: Callable[[], str]) -> Iterator[None]:
        stopwatch, told = Stopwatch(), False
        timeout = max(self._backend.plan.timeout or 0, LEAST_TIMEOUT_SECONDS)
        advice = f"Every node must see the same {self._path.parent}: set `out` to a folder on a shared file system."
        while True:
            yield
            waited = stopwatch.read()
            if interrupts.have_arrived() or self._launch.is_orphaned():
                raise CannotStart(f"It was interrupted while it waited for {whom()}.")
            if waited > timeout:
                raise CannotStart(f"There was no sign of {whom()} for {timeout:g} s. {advice}")
            if waited > _QUIET_SECONDS and not told and self._launch.rank == 0:
                told = True
                notices.say(f"waiting for {whom()}. {advice}")
            time.sleep(_POLL_SECONDS)

    def _write(self, name: str, content: bytes) -> None:
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path / name, content)
        except OSError as error:
            remove_empty([self._path, *self._made])
            raise RunFolder(self._path.parent).unwritable(error) from None

    def _read(self, name: str, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode(read_shared(self._path / name), type=kind)
        except msgspec.DecodeError:
            return None


def _require_same_settings(members: list[_Member]) -> None:
    for rank, member in enumerate(members):
        if member.settings != members[0].settings:
            pairs = zip(member.settings.splitlines(), members[0].settings.splitlines(), strict=False)
            odd = next((f"{here} against {there}" for here, there in pairs if here != there), "in their number")
            raise UsageError(
                f"the settings of rank {rank} on {member.host} differ from rank 0's: {odd}. Give every node the same."
            )
