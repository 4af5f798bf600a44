"""The events that a rank records. These types are the journal's format: add fields with defaults, and change none."""

from functools import lru_cache
from typing import Literal

from msgspec import Struct, field

JOURNAL_FORMAT = 2
FORMAT = 1  # of idle.json
ALGORITHM = "row-mix-64"  # how a journal's fingerprints are made. Only those of one algorithm can be compared
LASTING_STEPS = 16  # a fault that begins in mid-training, and may be meant for a while, is reported after so many
MAKING_THE_BATCH = "making the batch"  # the phase with which a step of the rig's own loop begins
MEETING = "waiting in init_process_group"
MANUAL = "the script"  # in place of an optimizer's name, for an update that no torch optimizer made
ENTERING_DDP = "the start of DDP's forward pass"
# The errors that leave a CUDA context unusable. Both the hooks and the checks look for them.
DEVICE_FAILED = (
    r"CUDA error: (device-side assert|an illegal (memory access|instruction)|misaligned address"
    r"|unspecified launch failure|uncorrectable ECC)"
)

ReducedBy = Literal["DDP", "a communication hook", "hand", "FSDP", "TorchRec"]
ShardedBy = Literal["FSDP", "DTensor", "TorchRec", "hand"]
SinceLast = Literal["kept", "undone", "written"]
SchedulerProblem = Literal["restarted", "overrun", "detached", "repeated"]
Ranges = tuple[tuple[int, int], ...]  # along one dimension, each from its start to before its stop
Sketch = list[float | None]  # projections, then the norm; None: not finite


@lru_cache(maxsize=256)
def _one_copy(ranks: tuple[int, ...]) -> tuple[int, ...]:
    """Every rank lists the ranks of its group. To keep and compare all these lists would take quadratic time."""
    return ranks


class Record(Struct, kw_only=True, omit_defaults=True, gc=False):
    """No record is part of a reference cycle, and garbage collection would take longer than reading them."""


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
    table: bool = False  # of any Embedding or EmbeddingBag
    max_norm: bool = False
    model: int = 0  # which of the process's models it is in
    where: str | None = None


class Sharding(Record, kw_only=True):
    """Tensors that are divided among the same ranks in the same way. Their `TensorInfo` has the whole shape."""

    by: ShardedBy
    ranks: tuple[int, ...]
    replicas: tuple[int, ...]  # those of the ranks that hold the same parts as this one, which is among them
    boxes: dict[str, tuple[Ranges, ...]]  # by name: the indices that this rank holds, along each dimension
    flat: bool = False  # the indices are those of the flattened tensor

    def __post_init__(self) -> None:
        self.ranks, self.replicas = _one_copy(self.ranks), _one_copy(self.replicas)


class Event(Record, kw_only=True, tag_field="kind", tag=str.lower):
    step: int = 0
    time: float = 0.0


class Started(Event, kw_only=True):
    torch: str
    device: str | None  # where this rank's tensors belong, if that is known
    emulated: bool


class Measuring(Event, kw_only=True):
    """What reads this rank's tensors. Written at the first update, and for each other kernel that is used."""

    kernel: str
    reason: str = ""  # why no quicker one does


class Connected(Event, kw_only=True):
    """The rank has its process group."""

    backend: str
    forced_by: tuple[str, ...] = ()  # the sparse tables for which the rig chose gloo over NCCL


class Phase(Event, kw_only=True):
    name: str


class Loss(Event, kw_only=True):
    value: float | None  # None: not finite
    accumulated: bool = False  # its gradients are added to those of the loss before
    divisor: float = 1.0  # the number by which its last operation divided it


class Finished(Event, kw_only=True):
    line: int | None = None  # its own line number, so that a lost line can be detected
    stopped: bool = False  # by --max-steps; nothing that the process does afterwards counts


class Unchecked(Event, kw_only=True):
    family: str
    what: str
    reason: str
    rig_failed: bool = False
    whole: bool = False  # it covers so much of the training that the whole family counts as not checked


class Approximated(Event, kw_only=True):
    """The virtual GPUs did something only roughly as CUDA does."""

    what: str
    reason: str


class Rejoined(Event):
    """The ranks leave Join or build DDP. They are synchronised again, even if their step counts differ."""


class Inventory(Event, kw_only=True):
    """Every tensor of the models in use. Written when it changes."""

    tensors: list[TensorInfo]
    shardings: list[Sharding] = []


class ModelParallel(Event, kw_only=True):
    """These ranks compute different parts of the model for the same samples."""

    how: Literal["tensor", "pipeline"]
    ranks: tuple[int, ...]
    compiled: bool = False  # the inputs of its tensor-parallel layers cannot be read


class Staged(Event, kw_only=True):
    """The rank runs these stages of torch's pipeline. Other stages may use the same names for other parameters."""

    stages: tuple[int, ...]
    names: list[str]


class ReplicatedInput(Event, kw_only=True):
    """A tensor-parallel layer takes this value to be the same on these ranks."""

    ranks: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    sketch: Sketch | None = None  # of floating-point values
    fingerprint: str = ""  # of any others
    where: str | None = None


class HandShards(Record, kw_only=True):
    """Every path from the loss to these parameters goes through a collective of the script's own among these ranks."""

    how: Literal["all-to-all", "tensor"]
    ranks: tuple[int, ...]
    names: list[str]
    doubtful: bool = False  # data-parallel code can have the same graph, as when it gathers negatives
    deep: bool = False  # they come before the region's layers, and nothing marks where the region begins
    closed: bool = False  # these ranks sum the gradient of their input
    same_input: bool = False  # they are column-parallel layers, and these ranks must have the same batch


class Shared(Record, kw_only=True):
    """The script itself all-reduced or broadcast this of these parameters among these ranks."""

    what: Literal["gradient", "weights"]
    ranks: tuple[int, ...]
    names: list[str]


class Followed(Event, kw_only=True):
    """What the script's own collectives show about its parameters. Written before an update, when it has changed."""

    shards: list[HandShards] = []
    copies: list[str] = []  # some path from the loss reaches them outside every region
    compiled: bool = False  # some parameters are in neither list, since a compiled graph holds collectives
    shared: list[Shared] = []
    tables: list[str] = []  # the weights of the Embedding and EmbeddingBag modules that no wrapper manages


class ExchangedTensor(Record, kw_only=True):
    size: int
    dtype: str
    checksum: int  # a sum over its values' hashes
    gradient: Sketch = []  # each entry is weighted by the hash of the value that it belongs to
    parameters: list[str] = []  # the nearest ones that an input depends on


class Exchanged(Event, kw_only=True):
    """A backward pass has gone through an autograd Function that makes an all-to-all."""

    ranks: tuple[int, ...]
    index: int  # the same on all these ranks for the same exchange
    inputs: list[ExchangedTensor]
    outputs: list[ExchangedTensor]
    dtypes: list[str] = []  # of all that was sent, in either direction
    where: str | None = None


class SumGradient(Event, kw_only=True):
    """The gradient of an activation that these ranks all-reduced, which none of them sends to the others."""

    ranks: tuple[int, ...]
    dtype: str
    sketch: Sketch
    parameters: list[str] = []  # the nearest ones that the activation depends on
    where: str | None = None


class Wrapping(Event, kw_only=True):
    """A wrapper is about to be built."""

    wrapper: Literal["DataParallel", "DistributedDataParallel"]
    carried: list[str]  # the parameters and buffers that it copies
    frozen: list[str] = []  # the parameters whose gradients DDP will not reduce, even if they get any
    ranks: tuple[int, ...] = ()
    devices: int = 0  # DataParallel's
    backend: str | None = None
    where: str | None = None

    def __post_init__(self) -> None:
        self.ranks = _one_copy(self.ranks)


class Parted(Event, kw_only=True):
    """torch's local SGD lets these parameters of DDP's differ by rank."""

    names: list[str]


class Inspected(Event, kw_only=True):
    """The models at a step's first forward pass."""

    operands: dict[str, str] = {}  # fingerprints of sparse buffers and attributes
    constants: dict[str, str] = {}  # and, in the first two steps, of the dense ones that no wrapper copies


class InvalidSparse(Event, kw_only=True):
    name: str | None
    problem: str
    where: str | None = None


class OutOfRange(Event, kw_only=True):
    """A lookup was given this id: before the device failed, or in a kernel that goes on with another row."""

    name: str
    id: int
    rows: int
    where: str | None = None


class KeysReordered(Event, kw_only=True):
    """A sharded collection took the ids of `key` for those of `feature`, which belongs to the table `name`."""

    name: str
    feature: str
    key: str
    where: str | None = None


class ColumnsReordered(Event, kw_only=True):
    """The script takes a sharded collection's output by position, and its keys are not in the tables' order."""

    name: str
    keys: list[str]
    declared: list[str]
    where: str | None = None


class Redrawn(Event, kw_only=True):
    """Sharding replaced weights that the script had set, and the first lookup used the new ones."""

    name: str
    where: str | None = None


class LostUpdate(Record, kw_only=True):
    name: str
    how: Literal["in place", "buffer assigned", "attribute assigned"]
    replicas: list[int]


class Replicated(Event, kw_only=True):
    """A forward pass of DataParallel."""

    tensors: int
    replicas: int = 0
    unsplit: bool = False  # every replica got the very same inputs
    lost: list[LostUpdate] = []
    skipped_tables: dict[str, list[int]] = {}  # sparse tables that only some replicas used, and those that did not


class Resized(Event, kw_only=True):
    """An assignment to `.data` changed an activation's shape, which autograd does not see."""

    module: str | None
    before: tuple[int, ...]
    after: tuple[int, ...]
    where: str | None = None


class Fed(Event, kw_only=True):
    """What the models were given since the last backward pass."""

    inputs: str  # a fingerprint
    random: bool = False  # the forward pass drew random numbers
    batch_statistics: bool = False
    eval_mode: bool = False  # every module with parameters was in it
    autocast: str | None = None
    by_loss: bool = False  # no module was called, so `inputs` is a fingerprint of the loss
    generators: str = ""  # a fingerprint of the state of torch's generators before forward
    parts: list[str] = []  # in the first steps, each input's fingerprint
    lengths: list[int] = []  # and its length
    # Only earlier releases wrote these, for a comparison with a one-rank run. They are hashes that add up over rows:
    rows: dict[str, int] = {}  # of each input
    ids: int | None = None  # of the ids that were looked up


class Shuffled(Event, kw_only=True):
    """Training has begun a pass over a sampler that shuffles."""

    sampler: int
    size: int
    head: list[int]  # its first indices
    shard: tuple[int, int] | None = None  # a DistributedSampler's rank and number of replicas
    seed: int | None = None  # its seed plus its epoch
    where: str | None = None


class Pass(Event, kw_only=True):
    """The first batch of a pass over a DataLoader has been used. Indices are those of the dataset under all Subsets."""

    number: int
    trains: bool = False  # otherwise it feeds an evaluation
    dataset: int  # a number for the dataset under all Subsets
    view: int  # and one for the loader's own dataset
    size: int | None = None  # of `dataset`; None for a stream
    pool: list[int] | None = None  # the followed indices that it can draw; None: all; empty: unknown
    sharded: bool = False  # by a DistributedSampler
    shuffles: bool = False  # it is meant to, by a sampler or a stream that is not torch's
    replacement: bool = False
    workers: int = 0
    where: str | None = None


class Loaded(Event, kw_only=True):
    """A batch of that pass has been used."""

    number: int
    size: int
    indices: list[int] = []  # of the first samples of the pass, and later of the followed ones
    fingerprints: list[str] = []  # of the first samples of the pass


class PassEnded(Event, kw_only=True):
    """The loader is exhausted, and all of its batches have been used."""

    number: int
    samples: int


class SampleField(Record, kw_only=True):
    """One tensor of a batch that has a single sample, for each of the indices that were read."""

    fingerprints: list[str] = []
    ids: list[list[int]] = []  # its first values, if they are integers


class Probed(Event, kw_only=True):
    """After training, the dataset was read at evenly spaced indices. Fields that are random are left out."""

    size: int
    fields: dict[str, SampleField]


class Vocabulary(Event, kw_only=True):
    """A dict of the script's that maps tokens to consecutive ids."""

    name: str
    rows: int  # one more than its largest id
    ids: dict[str, int]  # some of them, by a hash of the token
    by_text: bool = False  # its tokens are strings


class Dropped(Event, kw_only=True):
    """The gradients of a backward pass were cleared, and no update had used any of them."""

    name: str  # one of the parameters
    where: str | None = None
    next: str | None = None  # the place of the following pass
    moved: bool | None = None  # the weights changed between the two passes; None: they were not read
    read: bool = False  # the script may have used them: it clipped or replaced gradients, or wanted those of its inputs


class Masked(Event, kw_only=True):
    """Of a sample of a parameter's entries: those whose gradient the script had set to zero at the last update."""

    name: str
    entries: int
    moved: int  # their weights have changed since
    released: int = 0  # entries that were masked at some update, and have a gradient now
    where: str | None = None


class Untied(Event, kw_only=True):
    """The script had tied this parameter to another, and at an update they are two."""

    name: str
    other: str
    assigned: bool = False  # the script itself replaced one of them, or its module
    where: str | None = None  # of the tie


class Unfrozen(Event, kw_only=True):
    """This table has replaced a frozen one, and is trainable at an update."""

    name: str
    where: str | None = None


class LookedUp(Event, kw_only=True):
    """One of a table's first lookups."""

    name: str
    zero: bool = False  # a sample of its weights is all zero
    residue: int | None = None  # modulo 4, if all of the ids have the same and they are not all close together
    lowest: list[int] = []  # for a matrix of ids, in each column
    highest: list[int] = []
    columns: tuple[int, int, int] | None = None  # of a slice of ids: a number for the matrix, the start and the stop


class Linked(Event, kw_only=True):
    """A square sparse operand has as many rows as these two tables together."""

    name: str
    tables: dict[str, int]  # their rows, in the model's order
    last: int  # the highest node with an edge to another


class FreeRows(Event, kw_only=True):
    """Since the last update most rows of this table were put back, and these numbers of rows were not."""

    name: str
    free: int
    steady: int  # those of them that have had a gradient at every update
    idle: int  # and at none
    first: int  # the first idle row


class Sparsified(Event, kw_only=True):
    """The optimizer gets a sparse gradient that the script has built, and that lacks rows of the dense one."""

    name: str
    rows: int  # that are not zero in the dense one
    left_out: int
    empty: int  # the sparse one's rows of zeros
    where: str | None = None


class Unattached(Event, kw_only=True):
    """This line has given an autograd Function a term that needs a gradient, and backward has never reached either."""

    name: str | None  # the nearest parameter that the term depends on
    function: str
    collective: bool = False  # `function` is a plain collective, the term is its input, and the loss uses its result
    where: str | None = None


class EvalDropout(Event, kw_only=True):
    """A model in eval mode has applied dropout."""

    module: str | None = None  # the one that does it by hand; None: torch's function, without `training`
    inputs: str  # a fingerprint of the model's dense inputs; empty if it has none
    where: str | None = None


class Saved(Event, kw_only=True):
    """A file is about to get weights of a model. The lists have that model's trained parameters."""

    names: list[str] = []
    joined: list[str] = []  # it has them in another shape, as after the shards were gathered
    missing: list[str] = []
    where: str | None = None


class PaddingUsed(Event, kw_only=True):
    """The loss depends on a lookup of the table's padding row, which is not zero or is not the padding."""

    name: str
    row: int
    masked: int | None = None  # the id that the model does leave out; None: the row is not zero


class Aliased(Event, kw_only=True):
    """DDP is about to divide this sparse gradient in place, and backward still needs its values for other layers."""

    name: str


class StaleMaster(Event, kw_only=True):
    """An optimizer holds copies of the trained parameters, and none of them has this one's weights."""

    name: str
    where: str | None = None


class Uninitialised(Event, kw_only=True):
    """Nothing has written to this tensor between `to_empty` and the first update."""

    name: str
    used: bool = False  # it is a buffer whose values cannot be meant, and its module has taken it in training
    where: str | None = None


class Misscheduled(Event, kw_only=True):
    """A learning-rate scheduler does not fit the update that is about to be made."""

    scheduler: str
    problem: SchedulerProblem
    where: str | None = None  # at which it was built


class IdleClip(Event, kw_only=True):
    """A clipping function was given no gradient that an update has yet to apply."""

    where: str | None = None


class Restored(Event, kw_only=True):
    """`load_state_dict` has set these parameters' weights, or an optimizer's state for them."""

    what: Literal["weights", "state"]
    names: list[str]
    missing: dict[str, tuple[int, ...]] = {}  # the parameters that got no weights, with their shapes
    unused: dict[str, tuple[int, ...]] = {}  # if there are any: the keys that the module did not take
    fingerprint: str = ""  # of the rank's state or sharded weights; empty if every tensor is constant
    where: str | None = None


class Value(Record, kw_only=True):
    """A rank's part of a tensor in a checkpoint, a model or an optimizer."""

    key: str = ""  # in the checkpoint
    name: str | None = None  # of the parameter, if this is the very memory of its weights or its optimizer state
    state: str = ""  # the key in that state
    shape: tuple[int, ...]
    part: str = ""  # as in Reduction
    size: int
    dtype: str = "float32"
    sketch: Sketch


class Checkpoint(Event, kw_only=True):
    """A distributed checkpoint is about to be written, or has been read."""

    how: Literal["saved", "loaded"]
    path: str | None = None
    ranks: tuple[int, ...] = ()  # those that plan it together
    values: list[Value] = []
    optimizer: bool = False  # an optimizer's settings are among the keys
    with_state: str | None = None  # at a save: a parameter with optimizer state, if every optimizer has some
    absent: dict[str, tuple[int, ...]] = {}  # keys that were asked for and are not in it, with their shapes
    unread: dict[str, tuple[int, ...]] = {}  # its tensors that this rank did not ask for
    rates: list[tuple[float, float]] = []  # learning rates that the load changed in its dict: before and after
    where: str | None = None


class Held(Event, kw_only=True):
    """What the rank has at its first update after a load."""

    values: list[Value] = []  # all weights and optimizer state, if a distributed checkpoint was read
    placeholders: list[str] = []  # their state is still what torch made up, to have tensors to load into
    rates: list[float] = []


class Unconsolidated(Event, kw_only=True):
    """ZeroRedundancyOptimizer's `state_dict` has returned the state as it was some updates ago."""

    updates: int
    name: str | None  # a parameter whose state another rank holds
    where: str | None = None


class Reduction(Record, kw_only=True):
    name: str
    local: Sketch
    reduced: Sketch
    dtype: str = "float32"
    size: int = 1  # stored values
    repeats: int = 1  # the most entries that one row of the local gradient has
    # Which part of the tensor each sketch covers; empty for all. Equal parts are averaged, and different ones added.
    local_part: str = ""
    reduced_part: str = ""
    factor: float = 1.0  # the multiple of the mean that the script asked the wrapper for
    share: int | None = None  # as in BeforeUpdate


class Reduced(Event, kw_only=True):
    """Gradients before and after the ranks combined them."""

    by: ReducedBy
    index: int  # the same on all ranks for the same reduction
    gradients: list[Reduction]


class Packed(Event, kw_only=True):
    """These ranks are about to reduce the gradients of these parameters in one collective."""

    ranks: tuple[int, ...] = ()  # only earlier releases wrote it
    group: str = ""  # a fingerprint of the ranks, since to list them at every step would grow with the job
    names: list[str]


class Slicing(Event, kw_only=True):
    """FSDP is about to keep a different part of some weights on each of these ranks."""

    ranks: tuple[int, ...]
    fingerprint: str  # of a sample of the whole weights
    where: str | None = None


class OldWeights(Event, kw_only=True):
    """A forward pass is about to train on weights that FSDP gathered before the last update."""

    name: str
    where: str | None = None


class Uncleared(Event, kw_only=True):
    """`zero_grad` has left a gradient that FSDP has not reduced."""

    name: str
    where: str | None = None


class Relayed(Event, kw_only=True):
    """The gradient that a stage's backward pass begins with, or that it computes for the stage's input."""

    of: Literal["input", "output"]
    sketch: Sketch


class Rescaled(Event, kw_only=True):
    """The gradients of shards or stages as backward left them (`local`), and as the optimizer gets them (`reduced`)."""

    gradients: list[Reduction]
    where: str | None = None


class Gradient(Record, kw_only=True):
    layout: str = "dense"
    fingerprint: str = ""
    peak: float | None  # the largest magnitude; None: not finite
    empty: bool = False
    mismatch: str | None = None  # how its shape, dtype or device differs from the parameter's
    stale: bool = False
    cleared: bool = False  # `zero_grad` has filled it with zeros since the last backward pass, and it is still zero
    repeated: bool | None = None  # in light mode: it equals the one last applied; None: compare the fingerprints
    nonzero_elsewhere: bool = False  # in light mode: `peak` is 0 in the share alone. Read until the first that is not 0
    partial: bool = False  # replicas of the parameter hold different parts or terms of it
    sketch: Sketch | None = None  # only earlier releases wrote it, for a comparison with a one-rank run


class Fused(Record, kw_only=True):
    """An update that a table's kernel makes during backward."""

    given: dict[str, str] = {}  # the optimizer and its settings, as the script gave them before sharding
    rates: list[float] = []  # the learning rates in the `param_groups` of the optimizers that stand for the kernel
    lookups: int = 1  # in this backward pass. The kernel makes an update for each


class BeforeUpdate(Record, kw_only=True):
    name: str
    group: int
    gradient: Gradient | None = None
    swept: str = ""  # fingerprint of the rows that the sweep covers at this update; all rows, unless `period` > 1
    touched: str = ""  # fingerprint of the gradient's rows, where the sweep does not cover all
    period: int = 1
    share: int | None = None  # in light mode, which sixteenth of the rows the update's readings cover
    start: str | None = None  # at the first update of a parameter outside DDP: the fingerprint of all of it
    misplaced_state: dict[str, str] = {}  # optimizer state on another device than the parameter
    replaced: bool = False
    again: bool = False  # no backward pass has added to its gradient since it was last applied
    finite: bool = True  # read at its first update only
    fresh: bool = False  # the optimizer has no history of it
    fused: Fused | None = None
    since_last: SinceLast | None = None  # what became of the last update, if that read other rows. None: nothing new
    unreduced: bool = False  # FSDP holds a gradient of it that has not reached `.grad`
    sketch: Sketch | None = None  # of the swept rows; only earlier releases wrote it


class Updating(Event, kw_only=True):
    """An optimizer has its gradients, and is about to apply them."""

    optimizer: str
    groups: list[dict[str, str]]
    parameters: list[BeforeUpdate]
    reductions: int = 0  # forward passes of this step that armed DDP's reducer
    unfinished: list[str] = []  # parameters whose gradients DDP is still waiting for
    in_join: bool = False
    custom: bool = False  # its `step` is not torch's
    no_sync: bool = False  # the step's last forward pass through DDP was under `no_sync`
    first_updates: int = 0  # the parameters that the rank has begun to train, or has sharded since. 0: not counted
    where: str | None = None


class AfterUpdate(Record, kw_only=True):
    name: str
    weights: str
    state: dict[str, str] = {}
    finite: bool = True
    touched: str = ""  # as in BeforeUpdate, at updates 1, 2, 4, 8 and so on
    strayed: list[int] | None = None  # rows without a gradient that changed; None: the optimizer promises nothing
    wrong: list[int] | None = None  # rows that did not move as their gradient implies; None: that was not computed
    descent: float | None = None  # of an update by the script: the cosine between it and the negative gradient
    owner: int | None = None  # under ZeroRedundancyOptimizer, the one rank that holds its state


class Updated(Event, kw_only=True):
    parameters: list[AfterUpdate]
    hooked: bool = False  # the optimizer has step hooks of the user's


class Overflowed(Event):
    """GradScaler has skipped an update."""


class StillScaled(Event, kw_only=True):
    """Gradients were used while they held GradScaler's factor."""

    how: Literal["clipped", "applied", "fused"]
    name: str | None
    scale: float
    where: str | None = None


class DividedAgain(Event, kw_only=True):
    """A pipeline's schedule is about to divide gradients that an earlier call has left, and has divided already."""

    name: str
    divisor: int
    where: str | None = None


class Buffers(Event, kw_only=True):
    """Fingerprints of the buffers that DDP overwrites with rank 0's, other than normalisation statistics."""

    fingerprints: dict[str, str]


class FinalParameter(Record, kw_only=True):
    name: str
    weights: str | None = None  # None: it is gone, or has been changed since its last update
    state: dict[str, str] = {}
    turn: int = 0  # equal on ranks that have made the same updates
    trainable: bool = True
    reached: bool = False  # it has had a gradient
    optimized: bool = False  # an optimizer that holds it has stepped
    applied: bool = True  # at least once with a gradient
    anew: bool = False  # training has continued, so this replaces any earlier reading under this name
    finite: bool = True
    generation: int = 0  # how many earlier parameters were read under this name
    # The fingerprint in place of `weights`, if it was written to after its last update.
    rewritten: str | None = field(default=None, name="late")
    # A backward pass has reached it since the last update that the hooks saw.
    gradient_pending: bool = field(default=False, name="unapplied")
    unapplied_since: int | None = None  # from this step on it got gradients, and no update applied them any more
    cleared: bool = False  # its optimizer went on stepping meanwhile


class Final(Event, kw_only=True):
    """Every bit of every parameter and its optimizer state, as training left them.

    There is one more for each optimizer or module that is freed before the end, with weights still to be read.
    """

    parameters: list[FinalParameter]


class Operand(Record, kw_only=True):
    """A tensor that the code which raised could access."""

    tensor: TensorInfo
    on_line: bool = False  # the failing expression names it


class Split(Record, kw_only=True):
    """How DataParallel split one input."""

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


class Caught(Event, kw_only=True):
    """The script caught this exception from its training loop, and made no update afterwards."""

    error: Raised


class Unwatched(Event, kw_only=True):
    """Training took place where there are no hooks."""

    what: str


class Collective(Record, kw_only=True):
    name: str
    number: int
    group: str = "0"
    sizes: list[list[int]] = []
    pending: bool = False
    backend: str = ""
    during: str | None = None  # what the rank was doing when it issued it
    deadline: float | None = None  # the time at which the group's timeout ends it


class Idle(Record, kw_only=True):
    """The state of a rank that has had no event for a while. It is not progress, so it is not in the journal."""

    format: int
    since: float  # the time of its last event
    seconds: float
    stack: str
    collective: Collective | None = None  # the oldest that is pending, or else the latest
    waited: float = 0.0  # seconds for which that one has been pending, at the least
