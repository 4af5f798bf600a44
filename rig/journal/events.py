"""What a rank writes down. These types are the journal's format: add fields with defaults, and change none."""

from typing import Literal

from msgspec import Struct

FORMAT = 1
MAKING_THE_BATCH = "making the batch"  # the phase with which a step of the rig's own loop begins


class Record(Struct, kw_only=True, omit_defaults=True):
    pass


class Header(Record, kw_only=True):
    """A journal's first line."""

    format: int
    run_id: str
    rank: int
    fingerprint: str


class TensorInfo(Record, kw_only=True):
    name: str
    role: Literal["parameter", "buffer", "attribute", "other"]
    shape: tuple[int, ...]
    dtype: str
    device: str
    layout: str = "dense"
    trainable: bool = False
    aliases: tuple[str, ...] = ()  # the other names of a tied tensor
    sparse_table: bool = False  # the weight of an Embedding or EmbeddingBag with sparse=True
    max_norm: bool = False
    where: str | None = None


class Event(Record, kw_only=True, tag_field="kind", tag=str.lower):
    step: int = 0
    time: float = 0.0


class Started(Event, kw_only=True):
    torch: str
    device: str | None  # where this rank's tensors belong, if that is known
    emulated: bool


class Connected(Event, kw_only=True):
    """The rank has its process group."""

    backend: str
    forced_by: tuple[str, ...] = ()  # the sparse tables for which the rig chose gloo over NCCL


class Phase(Event, kw_only=True):
    name: str


class Loss(Event, kw_only=True):
    value: float | None  # None: not finite


class Finished(Event):
    pass


class Unchecked(Event, kw_only=True):
    family: str
    what: str
    reason: str
    rig_failed: bool = False


class Approximated(Event, kw_only=True):
    """The virtual GPUs did something only roughly as CUDA does."""

    what: str
    reason: str


class Inventory(Event, kw_only=True):
    """Every tensor of the models in use. Written when it changes."""

    tensors: list[TensorInfo]


class Wrapping(Event, kw_only=True):
    """A wrapper is about to be built."""

    wrapper: Literal["DataParallel", "DistributedDataParallel"]
    carried: list[str]  # the parameters and buffers that it copies
    ranks: tuple[int, ...] = ()
    backend: str | None = None
    where: str | None = None


class Inspected(Event, kw_only=True):
    """The models as a step's first forward pass found them."""

    operands: dict[str, str] = {}  # fingerprints of sparse buffers and attributes


class InvalidSparse(Event, kw_only=True):
    name: str | None
    problem: str
    where: str | None = None


class LostUpdate(Record, kw_only=True):
    name: str
    how: Literal["in place", "buffer assigned", "attribute assigned"]
    replicas: list[int]


class Replicated(Event, kw_only=True):
    """A forward pass of DataParallel."""

    tensors: int
    lost: list[LostUpdate] = []
    skipped_tables: dict[str, list[int]] = {}  # sparse tables that only some replicas used, and those that did not


class Resized(Event, kw_only=True):
    """An activation got another shape behind autograd's back."""

    module: str | None
    before: tuple[int, ...]
    after: tuple[int, ...]
    where: str | None = None


class Gradient(Record, kw_only=True):
    layout: str = "dense"
    fingerprint: str = ""
    peak: float | None  # the largest magnitude; None: not finite
    empty: bool = False
    mismatch: str | None = None  # how its shape, dtype or device differs from the parameter's
    stale: bool = False


class BeforeUpdate(Record, kw_only=True):
    name: str
    group: int
    gradient: Gradient | None = None
    swept: str = ""  # fingerprint of the rows that the sweep covers at this update; all rows, unless `period` > 1
    touched: str = ""  # fingerprint of the gradient's rows, where the sweep does not cover all
    period: int = 1
    start: str | None = None  # at the first update of a parameter outside DDP: the fingerprint of all of it
    misplaced_state: dict[str, str] = {}  # optimizer state on another device than the parameter
    replaced: bool = False


class Updating(Event, kw_only=True):
    """An optimizer has its gradients, and is about to apply them."""

    optimizer: str
    groups: list[dict[str, str]]
    parameters: list[BeforeUpdate]
    reductions: int = 0  # forward passes of this step that armed DDP's reducer
    in_join: bool = False
    where: str | None = None


class AfterUpdate(Record, kw_only=True):
    name: str
    weights: str
    state: dict[str, str] = {}
    finite: bool = True
    strayed: list[int] | None = None  # rows without a gradient that changed; None: the optimizer promises nothing


class Updated(Event, kw_only=True):
    parameters: list[AfterUpdate]
    hooked: bool = False  # the optimizer has step hooks of the user's


class Buffers(Event, kw_only=True):
    """Fingerprints of the buffers that DDP overwrites with rank 0's, other than normalisation statistics."""

    fingerprints: dict[str, str]


class FinalParameter(Record, kw_only=True):
    name: str
    weights: str
    state: dict[str, str] = {}
    reached: bool = False  # it has had a gradient
    optimized: bool = False


class Final(Event, kw_only=True):
    """Every bit of every parameter and its optimizer state, as training left them."""

    parameters: list[FinalParameter]


class Operand(Record, kw_only=True):
    """A tensor within reach of the code that raised."""

    tensor: TensorInfo
    on_line: bool = False  # the failing expression names it


class Split(Record, kw_only=True):
    """How DataParallel cut one input."""

    shape: tuple[int, ...]
    dim: int
    sizes: list[int]


class Raised(Record, kw_only=True):
    type: str
    message: str
    calls: list[str] = []  # qualified names of the functions on the stack, outermost first
    operands: list[Operand] = []
    module: str | None = None
    where: str | None = None
    replica: int | None = None
    device: str | None = None  # the replica's
    origin: Literal["training", "emulation"] = "training"


class Crashed(Event, kw_only=True):
    errors: list[Raised]  # one, or one for each DataParallel replica that raised
    splits: list[Split] = []
    gradients: dict[str, str] = {}  # the layout of each gradient that exists
    unused_tables: list[str] = []  # sparse tables that no forward pass of this step called
    ungraded: list[str] = []  # trainable parameters that the last backward pass did not reach
    in_join: bool = False
