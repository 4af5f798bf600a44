"""The state of each rank after the events so far."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from rig.report.wording import numbered
from rig.store import events
from rig.store.events import Event, TensorInfo

_ACTIVITIES: dict[type[Event], str] = {
    events.Inspected: "forward",
    events.Reduced: "the code after backward",
    events.Updating: "the optimizer step",
    events.Updated: "the code after the optimizer step",
}


@dataclass
class RankState:
    started: events.Started | None = None
    device: str | None = None  # where its tensors belong, if that is known
    emulated: bool = False
    backend: str | None = None
    kernels: set[str] = field(default_factory=set)  # that have read its tensors
    dtype: str = ""  # of the first parameter. It stays when the model is freed
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by name: the ranks that hold replicas
    shardings: dict[str, events.Sharding] = field(default_factory=dict)  # by name. They stay when the model is freed
    model_parallel: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the ranks that share its samples, by how
    stages: tuple[int, ...] = ()  # those that it runs of torch's pipeline
    staged: frozenset[str] = frozenset()  # their parameters
    followed: events.Followed = field(default_factory=events.Followed)  # the latest
    frozen: set[str] = field(default_factory=set)  # in DDP, and not reduced by it
    wrapping: events.Wrapping | None = None  # the latest
    replicated: events.Replicated | None = None  # the latest
    updating: events.Updating | None = None  # an update that has begun and not ended
    crash: events.Crashed | None = None
    step: int | None = None  # None: training has not begun
    activity: str = "start-up"
    autocast: str | None = None
    on_gpus: bool = False  # some tensor has been on a GPU
    trained: int = 0  # the number of steps, up to the last one that had a backward pass or an update
    first_updates: int = 0  # as in Updating
    joined: bool = False  # it has made updates inside Join
    by_optimizer: bool = False  # a torch optimizer has updated a model, and not only master copies
    finished: bool = False
    stopped: bool = False  # it finished because of --max-steps
    last_event: float = 0.0  # the time of the last event other than a crash

    def see(self, event: Event) -> None:
        if not isinstance(event, events.Crashed):
            self.last_event = max(self.last_event, event.time)
        match event:
            case events.Started():
                self.started, self.device, self.emulated = event, event.device, event.emulated
            case events.Measuring():
                self.kernels.add(event.kernel)
            case events.Connected():
                self.backend = event.backend
            case events.Inventory():
                self.tensors = {tensor.name: tensor for tensor in event.tensors}
                self.dtype = next((each.dtype for each in event.tensors if each.role == "parameter"), self.dtype)
                self.on_gpus = self.on_gpus or any(each.device.startswith("cuda") for each in event.tensors)
                self._note_shardings(event)
            case events.ModelParallel():
                self.model_parallel[event.how] = event.ranks
            case events.Staged():
                self.stages, self.staged = event.stages, frozenset(event.names)
            case events.Followed():
                self.followed = event
            case events.Wrapping():
                self.wrapping, self.backend = event, event.backend or self.backend
                self.frozen = (self.frozen - set(event.carried)) | set(event.frozen)
                self.groups.update(dict.fromkeys(event.carried if event.ranks else (), event.ranks))
            case events.Replicated():
                self.replicated = event
            case events.Updating():
                self.updating, self.joined = event, self.joined or event.in_join
                self.first_updates = max(self.first_updates, event.first_updates)
                if event.optimizer != events.MANUAL and not self.by_optimizer:
                    self.by_optimizer = any("#" not in each.name for each in event.parameters)
                for name in (
                    each.name for each in event.parameters if each.start is not None and each.name not in self.shardings
                ):
                    self.groups.pop(name, None)  # a new model outside DDP reuses the name
            case events.Fed():
                self.autocast = event.autocast or self.autocast
            case events.Updated():
                self.updating = None
            case events.Crashed():
                self.crash = self.crash or event  # after a thread's crash the process goes on
            case events.Finished():
                self.finished, self.stopped = True, event.stopped
            case events.Phase():
                self.activity = event.name
        self.activity = _ACTIVITIES.get(type(event), self.activity)
        training = type(event) in _ACTIVITIES or self.activity in (events.MAKING_THE_BATCH, "backward")
        if training or self.step is not None:
            self.step = event.step
        if isinstance(event, events.Updating) or (isinstance(event, events.Phase) and event.name == "backward"):
            self.trained = event.step + 1

    def holds(self, name: str) -> bool:
        """Whether the rank has any value of a sharded tensor."""
        return name in self.shardings and all(self.shardings[name].boxes[name])

    def is_half(self, name: str) -> bool:
        return name in self.tensors and self.tensors[name].dtype in ("bfloat16", "float16")

    def stages_of(self, name: str) -> tuple[int, ...]:
        """With the name, this identifies a parameter across the ranks of torch's pipeline."""
        return self.stages if name in self.staged else ()

    def _note_shardings(self, inventory: events.Inventory) -> None:
        for name in self.shardings.keys() & self.tensors.keys():
            del self.shardings[name]
            self.groups.pop(name, None)
        for sharding in inventory.shardings:
            self.shardings.update(dict.fromkeys(sharding.boxes, sharding))
            self.groups.update(dict.fromkeys(sharding.boxes, sharding.replicas))


def in_stages(name: str, stages: tuple[int, ...]) -> str:
    return f"{name} of {numbered('pipeline stage', stages)}" if stages else name


def split_by_majority(values: Mapping[int, Hashable]) -> tuple[list[int], list[int]]:
    """The ranks that hold the most common value (in a tie, the lowest rank's), and the others."""
    holders: dict[Hashable, list[int]] = defaultdict(list)
    for rank in sorted(values):
        holders[values[rank]].append(rank)
    majority = max(holders.values(), key=len)
    return majority, sorted(values.keys() - set(majority))
