"""What one rank records in an extra run of a script: enough to replay its steps, and to compare them."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from rig.errors import UsageError
from rig.store.folder import write_atomically

FORMAT = 1
COMPILE, LOSS_SCALING = "torch.compile", "loss scaling"  # in `Trace.switched_off`
MODEL_INPUT = "input"  # the start of a name in `Trace.variables`

Array = np.ndarray
Output = tuple[str, int, int]  # a module, the number of its call, and the index of a tensor in its result


class Place(Struct, kw_only=True, frozen=True, omit_defaults=True):
    """Where a tensor that a script shards by hand belongs in the whole model."""

    name: str  # empty for a copy that the rank does not use
    dim: int | None = None  # along which it is a part of the whole, from `start` in steps of `step`
    start: int = 0
    step: int = 1
    length: int = 0  # of the whole, along `dim`


class MicroBatch(Struct, kw_only=True):
    """From one backward pass to the next. The last dimensions of outputs and gradients are replaced by projections."""

    inputs: dict[str, Array] = {}
    received: list[str] = []  # the inputs that need a gradient, as the activations of an earlier stage do
    outputs: dict[Output, Array] = {}  # in forward order
    gradients: dict[Output, Array] = {}  # of the outputs, in backward order
    frozen: dict[Output, Array] = {}  # the outputs before the first one that needs a gradient
    loss: float = 0.0


class StepTrace(Struct, kw_only=True):
    """Parameters and their gradients are sketches: a few projections, and then the norm."""

    weights: dict[str, Array] = {}  # as the script left them, before a replay overwrites them
    untrained: dict[str, Array] = {}  # the same for buffers and frozen parameters; only in a stored recording
    micro_batches: list[MicroBatch] = []
    batches: int = 0  # read from data loaders until its update. Loaders that are read side by side count as one
    unclipped: dict[str, Array] = {}
    gradients: dict[str, Array | None] = {}  # as the optimizer got them
    stepped: dict[str, Array] = {}  # the smallest parameter of each optimizer, directly after its step
    settings: dict[str, dict[str, float | tuple[float, ...]]] = {}  # of each parameter group, by its first parameter
    scheduler_steps: tuple[int, int] = (0, 0)  # since the step before: by the user's code, and by a library
    random_states: list[str] = []  # after each use of a global generator that was not recorded
    doubts: list[str] = []  # reasons why a healthy step could differ
    where: str | None = None


class Trace(Struct, kw_only=True):
    format: int = FORMAT
    torch: str = ""
    rank: int = 0
    ranks: int = 1
    replicas: int = 1  # under DataParallel
    steps: list[StepTrace] = []
    last_weights: dict[str, Array] = {}
    epsilons: dict[str, float] = {}  # of each parameter's dtype
    samples: dict[str, list[list[bytes]]] = {}  # pickled, by epoch and batch
    finished_epochs: list[str] = []
    lengths: dict[str, int] = {}  # of the data loaders
    draws: dict[str, list[bytes]] = {}  # pickled results of random functions, by the line that called them
    oversize: bool = False  # it was given a larger batch than the script asked for
    switched_off: list[str] = []  # such as dropout
    rates: dict[str, list[float]] = {}  # of what was switched off: dropout's probabilities, BatchNorm's momentums
    precisions: dict[str, float] = {}  # each kind of mixed precision that was left on, with its epsilon
    batch_sizes: dict[str, int] = {}  # that the script asked for, by epoch
    edited_lines: list[str] = []  # those that a replay matched with a recorded line that has another text
    shapes: dict[str, tuple[int, ...]] = {}  # of the rank's parameters and buffers; for a shard, of the whole
    sharded: dict[str, str] = {}  # what shards each tensor, such as "FSDP" or "hand"
    boxes: dict[str, tuple[str, int]] = {}  # the key and size of each shard, until the ranks' sketches are joined
    places: dict[str, Place] = {}  # by the name that the tensor has on this rank
    fused: list[str] = []  # a kernel updates them, and their "gradient" is their change, divided by the learning rate
    rounded: list[str] = []  # the parameters of an optimizer that computes in bf16, as Muon does
    one_device: bool = False  # nothing in the script asked for a rank, a number of GPUs or a wrapper
    gathers: bool = False  # between a forward and a backward pass
    direct: bool = False  # it calls `forward` itself, and that calls no module
    manual: bool = False  # the script updates its weights without a torch optimizer
    doubts: dict[str, str] = {}  # why a tensor's gradient could differ in a healthy run
    unreadable: list[str] = []  # for each trained tensor that the rig cannot read, a sentence that says so
    first_batches: list[str] = []  # a hash of the samples of each epoch's first batch
    follows: int | None = None  # an earlier rank whose samples it shares
    mesh: tuple[int, ...] = ()  # the shape of a mesh that one process asked for, and did not get
    variables: list[dict[str, Array]] = []  # for each micro-batch, the script's tensors when it calls its model
    by_update: list[str] = []  # a replay left their gradients alone, so their updates are compared in place of those


class _Versioned(Struct):
    format: int


class TraceFolder(Struct, frozen=True):
    """One extra run."""

    path: Path

    def trace(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.trace"

    def done(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.done"

    def weights(self, step: int, rank: int | None = None) -> Path:
        """With a rank, its shards."""
        return self.path / f"step-{step}-weights{_of(rank)}.pt"

    def gradients(self, step: int, update: int, rank: int | None = None) -> Path:
        return self.path / f"step-{step}-gradients-{update}{_of(rank)}.pt"

    @property
    def places(self) -> Path:
        """Those of all ranks, for the run to read. They are too long for a variable."""
        return self.path / "places"

    @property
    def progress(self) -> Path:
        """It grows while any rank trains."""
        return self.path / "progress"

    def save(self, trace: Trace) -> None:
        write_atomically(self.trace(trace.rank), msgspec.msgpack.encode(trace, enc_hook=_encode_array))

    def load(self) -> list[Trace]:
        first = self._load(0)
        return [first, *map(self._load, range(1, first.ranks))]

    def _load(self, rank: int) -> Trace:
        try:
            content = self.trace(rank).read_bytes()
            if (found := msgspec.msgpack.decode(content, type=_Versioned).format) == FORMAT:
                return msgspec.msgpack.decode(content, type=Trace, dec_hook=_decode_array)
        except (OSError, msgspec.DecodeError) as error:
            raise UsageError(f"{self.trace(rank)} cannot be read as a trace: {error}.") from None
        raise UsageError(f"{self.trace(rank)} has format {found}; this release reads format {FORMAT}.")


def _of(rank: int | None) -> str:
    return "" if rank is None else f"-rank-{rank}"


def _encode_array(array: Array) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _decode_array(kind: type, encoded: Any) -> Array:
    dtype, shape, data = encoded
    return np.frombuffer(data, dtype).reshape(shape)
