"""Reads and changes the mounts of this process, in a namespace of its own."""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rig.sandbox.libc import call

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _UNBINDABLE, _PRIVATE = 1, 1 << 5, 1 << 12, 1 << 14, 1 << 17, 1 << 18
# In a user namespace, a remount must repeat these flags.
_LOCKED = {"nosuid": 2, "nodev": 4, "noexec": 8}
_CAPABILITY_VERSION = 0x20080522


class Mount(NamedTuple):
    id: str
    parent: str
    path: Path
    options: list[str]
    type: str
    source: str


def visible() -> list[Mount]:
    """The mounts that no other mount hides. Each comes before the mounts below it."""
    mounts = [_parse(line) for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n") if line]
    ids = {mount.id for mount in mounts}
    children = defaultdict(list)
    for mount in mounts:
        children[mount.parent if mount.parent in ids and mount.parent != mount.id else ""].append(mount)

    def below(parent: str) -> Iterator[Mount]:
        paths = {mount.path for mount in children[parent]}
        for mount in children[parent]:
            if paths.isdisjoint(mount.path.parents):
                if all(child.path != mount.path for child in children[mount.id]):
                    yield mount
                yield from below(mount.id)

    return list(below(""))


def _parse(line: bytes) -> Mount:
    fields = [
        os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))
        for field in line.split(b" ")
    ]
    return Mount(fields[0], fields[1], Path(fields[4]), fields[5].split(","), fields[-3], fields[-2])


def unshare() -> None:
    """Enter a mount namespace. No mount passes between it and the parent namespace, in either direction."""
    try:
        call("unshare", _CLONE_NEWNS, doing="creating a mount namespace")
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS, doing="creating a user namespace")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None, doing="making the mounts private")


def in_user_namespace() -> bool:
    return Path("/proc/self/uid_map").read_text().split() != ["0", "0", "4294967295"]


def drop_capabilities() -> None:
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24), doing="dropping capabilities")


def mount(kind: str, source: str, target: Path, options: str = "") -> None:
    call("mount", source, target, kind, 0, options, doing=f"mounting {kind} on {target}")


def bind(source: Path, target: Path) -> None:
    """Show `source`, with the mounts below it, at `target`."""
    call("mount", source, target, None, _BIND | _RECURSIVE, None, doing=f"binding {source}")


def exclude_from_binds(target: Path) -> None:
    call("mount", None, target, None, _UNBINDABLE, None, doing=f"making {target} unbindable")


def make_read_only(target: Path, options: list[str]) -> None:
    """Affects one mount, and not those below it. `options` are those that it has now."""
    flags = _REMOUNT | _BIND | _READ_ONLY | sum(_LOCKED.get(option, 0) for option in options)
    call("mount", None, target, None, flags, None, doing=f"making {target} read-only")
