"""The folder that `rig record` writes, and `rig diff` reads."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import xxhash
from msgspec import Struct, structs

from rig.errors import UsageError
from rig.store import loading
from rig.store.folder import encode, write_atomically
from rig.store.traces import Trace, TraceFolder

FORMAT = 1


class RecordingIndex(Struct, kw_only=True):
    format: int = FORMAT
    id: str
    origin: str  # the id of the recording that it replays, or else its own
    command: str
    emulated: bool = False
    checksums: dict[str, str] = {}  # by path inside the folder


@dataclass(frozen=True)
class Recording:
    name: str
    index: RecordingIndex
    run: list[Trace]
    perturbed: dict[int, list[Trace]]
    """The same run on weights that were moved by a few rounding errors, by `Replay.perturbation`."""


@dataclass(frozen=True)
class RecordingFolder:
    path: Path

    @property
    def index(self) -> Path:
        """It is written last, so a folder that has it is complete."""
        return self.path / "recording.json"

    @property
    def run(self) -> TraceFolder:
        return TraceFolder(self.path / "steps")

    def perturbed(self, perturbation: int) -> TraceFolder:
        return TraceFolder(self.path / f"rounding{perturbation:+}")

    def finish(self, index: RecordingIndex) -> int:
        """Write the index. Returns the size of the recording in bytes."""
        files = sorted(each for pattern in ("*/*.trace", "*/*.pt") for each in self.path.glob(pattern))
        checksums = {each.relative_to(self.path).as_posix(): _checksum(each) for each in files}
        write_atomically(self.index, encode(structs.replace(index, checksums=checksums)))
        return sum(each.stat().st_size for each in files)

    def load(self, perturbations: Iterable[int], *, weights: bool = False) -> Recording:
        """Nothing is unpickled. `weights`: also verify the files that only a replay needs."""
        if not self.index.exists():
            raise UsageError(f"{self.path} is not a recording: it has no {self.index.name}. `rig record` makes one.")
        index = loading.load(self.index, RecordingIndex, FORMAT, "a recording")
        for name, checksum in index.checksums.items():
            path = self.path / name
            if (weights or name.endswith(".trace")) and not (path.is_file() and _checksum(path) == checksum):
                raise UsageError(f"{path} is {'damaged' if path.exists() else 'missing'}. Record the run again.")
        perturbed = {size: self.perturbed(size).load() for size in perturbations}
        return Recording(str(self.path), index, self.run.load(), perturbed)


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 24):
                digest.update(block)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    return digest.hexdigest()
