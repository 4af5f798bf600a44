"""Gives the process a new root, in which every writable mount is an overlay. Writes go to the upper layers."""

import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from rig.sandbox import copies, mounts, renames
from rig.sandbox.mounts import Mount

_SOURCE = "rig-sandbox"
_SHARED_MEMORY = Path("/dev/shm")
# These hold devices and the kernel's state, and no files of the user.
_KERNEL_TYPES = {"proc", "sysfs", "devtmpfs", "devpts", "mqueue", "cgroup", "cgroup2", "nsfs", "binfmt_misc"}


def enter(scratch: Path, writable: Sequence[Path]) -> None:
    directory = Path.cwd()
    # This also triggers the automounts of these paths. Later automounts do not reach the new namespace.
    likely = copies.likely_folders()
    mounts.unshare()
    real = mounts.visible()
    tree = _Tree(scratch / "overlay", real, likely)
    for mount in real:
        if _is_reachable(mount.path):
            tree.add(mount)
    tree.add_shared_memory()
    tree.add_sockets()
    for path in writable:
        mounts.bind(path, tree.at(path))
    # A lookup of an overlay's own layers fails with ELOOP, which would stop a script that walks the temporary folder.
    mounts.mount("tmpfs", _SOURCE, tree.at(tree.folder))
    os.chroot(tree.root)
    os.chdir(directory)
    _verify(writable, tree.private)
    if os.geteuid() != 0:
        mounts.drop_capabilities()
    if mounts.in_user_namespace():
        renames.copy_across_layers()


def _stays_as_it_is(mount: Mount) -> bool:
    kernel_path = mount.path == Path("/dev") or mount.path.parts[1:2] in [("proc",), ("sys",)]
    return kernel_path or mount.type in _KERNEL_TYPES or "ro" in mount.options


def _is_reachable(path: Path) -> bool:
    try:
        os.close(os.open(path, os.O_PATH))
    except (PermissionError, FileNotFoundError):
        return False
    return True


def _verify(writable: Sequence[Path], private: set[Path]) -> None:
    """Ask the kernel whether any real mount is still writable."""
    for mount in mounts.visible():
        safe = _stays_as_it_is(mount) or mount.source == _SOURCE or mount.path in private
        if not safe and not any(map(mount.path.is_relative_to, writable)) and _is_reachable(mount.path):
            raise OSError(f"{mount.path} is still writable")


class _Tree:
    """The new root, while it is built. Its methods take real paths."""

    def __init__(self, folder: Path, real: list[Mount], likely: list[Path]) -> None:
        self.folder = folder
        self.root = folder / "root"
        self.private: set[Path] = set()
        self._mounts = {mount.path: mount for mount in real}
        self._above_mounts = {parent for mount in real for parent in mount.path.parents}
        self._numbers = itertools.count()
        # Each has a limit of its own, so that a full /dev/shm does not use up that of the user's folders.
        self._foreign_copier, self._split_copier = copies.Copier(), copies.Copier()
        self._memory, self._layers = folder / "memory", folder / "disk"
        for each in self.root, self._memory, self._layers:
            each.mkdir(parents=True)
        mounts.mount("tmpfs", _SOURCE, self._memory)
        mounts.mount("tmpfs", _SOURCE, self.root)
        mounts.exclude_from_binds(self.root)
        self._foreign: list[Path] = []
        self._choose_layers()
        if mounts.in_user_namespace():
            roots = [mount.path for mount in real if not _stays_as_it_is(mount) and mount.type != "autofs"]
            self._foreign = copies.foreign_paths(likely, roots, {folder, *self._mounts})

    def at(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    def add(self, mount: Mount) -> None:
        if _stays_as_it_is(mount):
            mounts.bind(mount.path, self.at(mount.path))
        elif mount.type == "autofs" or not os.access(mount.path, os.F_OK) or not mount.path.is_dir():
            self._add_read_only(mount.path)
        elif mount.path == _SHARED_MEMORY.resolve():
            # Before version 2.34, glibc's shm_open needs a real tmpfs here.
            self._split(mount.path, self._memory)
        else:
            self._add_folder(mount.path)

    def add_shared_memory(self) -> None:
        """/dev/shm can be a plain folder of /dev, which stays real."""
        if _SHARED_MEMORY not in self._mounts and _SHARED_MEMORY.is_dir() and not _SHARED_MEMORY.is_symlink():
            self._split(_SHARED_MEMORY, self._memory)
            for mount in self._mounts.values():
                if _SHARED_MEMORY in mount.path.parents and _is_reachable(mount.path):
                    self.add(mount)

    def add_sockets(self) -> None:
        """A socket does not connect through an overlay. User lookup (sssd) and NVIDIA's daemons need theirs."""
        lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()
        for name in {line[line.index(" /") + 1 :] for line in lines if " /" in line}:
            with suppress(OSError):  # It is closed, or belongs to another user or container.
                if (path := Path(name).resolve()).is_socket():
                    self._add_read_only(path)

    def _choose_layers(self) -> None:
        """Prefer the disk, since checkpoints are large. NFS and a container's overlay cannot hold an upper layer."""
        # Only the real root may rename folders of the lower layer. "volatile" saves a sync of the whole disk at exit.
        base = "userxattr" if mounts.in_user_namespace() else "redirect_dir=on"
        trial = self._memory / "trial"
        trial.mkdir()
        choices = list(itertools.product([self._layers, self._memory], [f"{base},volatile", base]))
        for choice in choices:
            self._layers, self._options = choice
            try:
                # Old kernels refuse a lower layer that contains the upper one, as this one does.
                self._overlay(self.folder, trial)
                (trial / "file").touch()
            except OSError:
                if choice == choices[-1]:
                    raise
            else:
                return

    def _add_folder(self, path: Path) -> None:
        try:
            self._overlay(path, self.at(path))
        except OSError:
            # In a user namespace, the kernel refuses a lower layer that has mounts below it.
            if path in self._above_mounts and os.access(path, os.R_OK | os.X_OK):
                self._split(path, self._layers)
            else:
                self._add_read_only(path)

    def _overlay(self, lower: Path, target: Path) -> None:
        upper, work = self._new_folder(self._layers), self._new_folder(self._layers)
        with ExitStack() as stack:
            # Descriptors stand for the paths, which may contain the separators "," and ":".
            options = [self._options]
            for key, path in ("lowerdir", lower), ("upperdir", upper), ("workdir", work):
                descriptor = os.open(path, os.O_PATH)
                stack.callback(os.close, descriptor)
                options.append(f"{key}=/proc/self/fd/{descriptor}")
            if lower not in self._above_mounts:
                self._foreign_copier.copy_up(self._foreign, lower, upper)
            copies.copy_access(lower, upper)
            mounts.mount("overlay", _SOURCE, target, ",".join(options))

    def _split(self, path: Path, layers: Path) -> None:
        """Replace the folder with a private one, and add its entries one by one.

        Its folders and large files become mount points, so the run cannot delete or rename them.
        """
        private = self._new_folder(layers)
        mounts.bind(private, self.at(path))
        self.private.add(path)
        for entry in list(os.scandir(path)):
            source, copy = Path(entry), private / entry.name
            with suppress(FileNotFoundError):  # Another process has deleted it.
                if entry.is_symlink():
                    copy.symlink_to(source.readlink())
                elif source in self._mounts:
                    # `add` mounts it later. A dead mount cannot tell its type, and is a folder.
                    is_file = os.access(source, os.F_OK) and not source.is_dir()
                    (copy.touch if is_file else copy.mkdir)()
                elif entry.is_dir():
                    copy.mkdir()
                    self._add_folder(source)
                elif not self._split_copier.copy_file(source, copy):
                    copy.touch()
                    self._add_read_only(source)
        copies.copy_access(path, private)

    def _add_read_only(self, path: Path) -> None:
        mount = next(self._mounts[each] for each in [path, *path.parents] if each in self._mounts)
        mounts.bind(path, self.at(path))
        mounts.make_read_only(self.at(path), mount.options)

    def _new_folder(self, parent: Path) -> Path:
        folder = parent / str(next(self._numbers))
        folder.mkdir()
        return folder
