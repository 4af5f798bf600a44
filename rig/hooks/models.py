"""Finds the models that are in use, and gives their tensors names that are the same on every rank."""

import gc
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct
from torch import Tensor, jit, nn

from rig.hooks import frames
from rig.hooks.model_tensors import TABLES, ModelTensors, class_name, wrapped_by
from rig.hooks.outline import Outline
from rig.hooks.recorder import Recorder, around
from rig.hooks.shards import Claims, Shard
from rig.patching import Function, Patches
from rig.sparse.layouts import is_sparse
from rig.store.events import LASTING_STEPS, Inventory, Sharding, Sketch, TensorInfo

_NONE = range(0)


class History(Struct):
    """What has happened to a parameter so far."""

    synced: bool = False  # a wrapper reduces its gradient
    shard: Shard | None = None
    by_hand: bool = False  # the script's own collectives may make it a shard
    reduced: tuple[Sketch, int | None] | None = None  # of a shard's gradient as backward left it, with its share
    reached: bool = False
    updates: int = 0
    applications: int = 0  # the updates that had a gradient
    read: bool = False  # the hooks have read it at an update
    sweep: int = 0  # updates since the ranks last had equal update counts
    restored_at: int = 0  # `sweep` at the last load of its weights or state, after which light mode reads it whole
    applied: bool = False  # an optimizer has applied the present gradient, and nothing has cleared it since
    ever_applied: bool = False
    added_to: bool = False  # by a backward pass, since the last update
    zeroed: bool = False  # in place, by `zero_grad`, since that pass
    stale: bool | None = None  # whether every backward pass since has found it nonzero; None: there was no pass
    waiting: range = _NONE  # from the first step to the last that gave it a gradient, since one was last applied
    longest_wait: int = 0  # of those that an update ended
    updates_without: int = 0  # since then, the updates that had no gradient for it

    @property
    def unapplied_since(self) -> int | None:
        """The step from which its gradients were no longer applied, if that has lasted far longer than ever before."""
        lasting = self.applications and len(self.waiting) >= max(LASTING_STEPS, 2 * self.longest_wait + 1)
        return self.waiting.start if lasting else None

    def note_gradient(self, step: int) -> None:
        self.reached, self.added_to, self.zeroed = True, True, False
        # Two steps without a gradient end the wait. One can come from an optimizer that stops stepping.
        self.waiting = range(self.waiting.start if self.waiting and self.waiting.stop >= step - 1 else step, step + 1)

    def note_update(self, with_gradient: bool) -> None:
        self.updates, self.stale, self.applied, self.added_to = self.updates + 1, None, with_gradient, False
        self.zeroed = False
        if with_gradient:
            self.reached = self.ever_applied = True
            self.applications += 1
            self.longest_wait, self.waiting, self.updates_without = max(self.longest_wait, len(self.waiting)), _NONE, 0
        else:
            self.updates_without += 1

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's values of the parameter, of its gradient, or of a tensor in its optimizer state."""
        return tensor if self.shard is None else self.shard.local(tensor)

    def local_gradient(self, parameter: Tensor) -> Tensor | None:
        if self.shard is None:
            return parameter.grad
        return None if (gradient := self.shard.gradient(parameter)) is None else self.shard.local(gradient)

    def local_state(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """A partial sum differs between replicas, and is left out."""
        if (shard := self.shard) is None:
            return state
        local = dict(state)
        for key, each in state.items():
            if isinstance(each, Tensor):
                local[key] = "a partial sum" if shard.part(each) else shard.local(each)
        return local


class Models:
    def __init__(self, recorder: Recorder, claims: Sequence[Claims] = ()) -> None:
        self._recorder, self._claims = recorder, claims
        # Keyed by id, since a module can define `__eq__` and have no hash.
        self._alive: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._members: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._roots: list[tuple[weakref.ref[nn.Module], str]] = []
        self._prefixed: Counter[str] = Counter()
        self._built_at: dict[int, str | None] = {}
        self._journaled: tuple[list[TensorInfo], list[Sharding]] = [], []
        self._shards: dict[str, Shard] = {}
        self._shard_names: dict[int, str] = {}  # by the id that each one's parameter had at the last walk
        self._slots: dict[str, tuple[weakref.ref[nn.Module], str]] = {}  # by name, each parameter's module and key
        self._outline: Outline | None = None  # of the models as they were journaled
        self._trains_attributes = False  # some trainable tensors are not registered as parameters
        self.inventories = 0
        self.first_updates = 0  # as in Updating
        self.walks = 0  # what was derived from names and histories holds until this changes
        self.tables_called: set[int] = set()  # ids of this step's lookup modules, replicas included
        self.updated_in_backward: dict[str, None] = {}  # the fused tables, in the latest pass
        self.replicas: list[ModelTensors] = []  # during a forward pass of DataParallel
        # By module, the ids of the parameters that an adapter has reported as not checked.
        self.skipped: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()
        self.history: defaultdict[str, History] = defaultdict(History)
        recorder.on_step.append(self.tables_called.clear)

    def install(self, patches: Patches) -> None:
        def track(original: Function, module: nn.Module, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            self._alive[id(module)] = module
            if isinstance(module, TABLES):
                self._built_at[id(module)] = frames.caller()

        around(patches, nn.Module, "__init__", track)
        around(patches, nn.Module, "__setstate__", track)  # copies and unpickled modules

    def model_tensors(self) -> ModelTensors:
        """This walks all the models. A hook that runs at every step uses `refresh` or `parameters` instead."""
        if self._outline is not None and self._outline.sparse_tensors() is None:
            self._outline = None  # the models may change back, but what is set below would not
        model_tensors, self.walks = ModelTensors(self._claims), self.walks + 1
        self._roots = [(reference, prefix) for reference, prefix in self._roots if reference() is not None]
        for index, (reference, prefix) in enumerate(self._roots):
            if (root := reference()) is not None:
                model_tensors.add(root, prefix, index)
        owned = [
            (each.name, each.module) for each in model_tensors if each.role == "parameter" and each.module is not None
        ]
        self._slots = {name: (weakref.ref(module), name.rpartition(".")[2]) for name, module in owned}
        shards = {each.name: each.shard for each in model_tensors if each.shard is not None}
        for name in (each.name for each in model_tensors if each.name in self._shards and each.shard is None):
            self.history[name].shard, self.history[name].synced = None, False  # the wrapper has been removed
        for name, shard in shards.items():
            self.first_updates += self.history[name].read and self.history[name].shard is None
            self.history[name].shard = shard
            self.history[name].synced |= shard.reduced
        self._shards, self._shard_names = shards, {id(shard.parameter()): name for name, shard in shards.items()}
        self._trains_attributes = any(each.role != "parameter" and each.trainable for each in model_tensors)
        return model_tensors

    def refresh(self) -> dict[str, Tensor]:
        """Walk the models and journal their inventory, if they have changed. Returns their sparse tensors by name."""
        if self._outline is not None and (sparse := self._outline.sparse_tensors()) is not None:
            return sparse
        self._outline = None
        self.journal(model_tensors := self.model_tensors())
        self._outline = Outline(model_tensors)
        if any(isinstance(module, jit.ScriptModule) for _, module in model_tensors.modules.values()):
            what = "the inside of TorchScript modules"
            self._recorder.unchecked(("placement", "gradient"), what, "no hook can run there")
        return {each.name: each.tensor for each in model_tensors if is_sparse(each.tensor)}

    def parameters(self) -> dict[str, Tensor]:
        """By name, with trainable attributes. Quicker than `model_tensors`, whose last call says where to look."""
        if self._trains_attributes:
            return {e.name: e.tensor for e in self.model_tensors() if e.role == "parameter" or e.trainable}
        found: dict[str, Any] = {}
        shards = self._shards
        for name, (owner, key) in self._slots.items():
            if name in shards:
                if (sharded := shards[name].parameter()) is not None:
                    found[name] = sharded
            # A TorchScript module's store has no `get`.
            elif (module := owner()) is not None and key in (store := module._parameters) and store[key] is not None:
                found[name] = store[key]
        return found

    def parameter(self, name: str) -> Tensor | None:
        found = self.registered(name)
        return self.parameters().get(name) if found is None and self._trains_attributes else found

    def registered(self, name: str) -> Tensor | None:
        """`parameter`, without trainable attributes. Its time does not grow with the models."""
        if name in self._shards:
            return self._shards[name].parameter()
        if name not in self._slots:
            return None
        owner, key = self._slots[name]
        return module._parameters[key] if (module := owner()) is not None and key in module._parameters else None

    def names_of(self, parameters: Sequence[Tensor]) -> list[str]:
        """Of parameters that a wrapper has sharded. Their model is adopted, if it is new."""
        if any(self.registered(self._shard_names.get(id(each), "")) is not each for each in parameters):
            self.adopt_owners(parameters)
            self.journal(self.model_tensors())
        return [self._shard_names[id(each)] for each in parameters]

    def owners(self) -> list[tuple[str, nn.Module]]:
        """Each parameter's name, with the module that it is registered in."""
        return [(name, module) for name, (owner, _) in self._slots.items() if (module := owner()) is not None]

    def trainables(self) -> dict[str, Tensor]:
        """Those that get a `.grad`. A shard may be a view of the tensor that autograd knows."""
        return {
            name: each
            for name, each in self.parameters().items()
            if each.requires_grad
            and (not (shard.fused or shard.frozen) if (shard := self._shards.get(name)) else each.is_leaf)
        }

    def is_fused(self, name: str) -> bool:
        return name in self._shards and self._shards[name].fused

    def discover(self) -> None:
        """Find the modules that were built before the hooks were installed."""
        self._alive.update({id(each): each for each in gc.get_objects() if issubclass(type(each), nn.Module)})

    def knows(self, module: nn.Module) -> bool:
        return self._members.get(id(module)) is module

    def path_of(self, module: nn.Module) -> str:
        """Such as `encoder.layers.0`, also for a replica's module. Empty for a root or an unknown module."""
        found = (each.modules.get(id(module)) for each in (*self.replicas, self.model_tensors()))
        return next((entry[0] for entry in found if entry), "")

    def roots(self) -> list[nn.Module]:
        return [root for reference, _ in self._roots if (root := reference()) is not None]

    def is_root(self, module: nn.Module) -> bool:
        for reference, _ in self._roots:  # noqa: SIM110, as this is asked at every call of every module
            if reference() is module:
                return True
        return False

    def restart(self) -> None:
        """A new journal needs the inventory again, and the other ranks have no record of earlier updates."""
        self._journaled, self._outline, self.walks = ([], []), None, self.walks + 1
        self.history.clear()
        self.discover()

    def journal(self, model_tensors: ModelTensors) -> None:
        """Write the inventory, if it has changed."""
        tensors = [named.describe(self._built_at.get(id(named.table))) for named in model_tensors]
        if (inventory := (tensors, _shardings(model_tensors))) != self._journaled:
            self._journaled, self.inventories = inventory, self.inventories + 1
            self._recorder.tell(Inventory(tensors=tensors, shardings=inventory[1]))

    def adopt(self, module: nn.Module) -> bool:
        """Follow the model that this module is part of. True if that model is new."""
        if self.knows(module):
            return False
        self._members[id(module)] = module
        if not (given := ModelTensors(self._claims).add(module)).tensors:  # such as a loss that each step builds anew
            return False
        known = self.model_tensors()
        self._members.update({key: member for key, (_, member) in known.modules.items()})
        found = ((each, known.tensors.get(id(each.tensor))) for each in given)
        if all(old is not None and (old.shard or not new.shard) for new, old in found):
            return False
        root = self._topmost(module)
        own = ModelTensors(self._claims).add(root)
        if not self._shards.keys().isdisjoint(named.name for named in own):
            # A sharded model is in reference cycles. Names must not depend on when each rank's collector runs.
            del known
            gc.collect()
            known = self.model_tensors()
        self._members.update({key: member for key, (_, member) in own.modules.items()})
        self._outline = None
        # A root that turns out to be part of this one is named from here on.
        self._roots = [(reference, prefix) for reference, prefix in self._roots if id(reference()) not in own.modules]
        prefix = ""
        if {named.name for named in own} & {named.name for named in self.model_tensors()}:
            self._prefixed[kind := class_name(root)] += 1
            prefix = f"{kind}#{self._prefixed[kind] + 1}."
        self._roots.append((weakref.ref(root), prefix))
        for named in own:
            if id(named.tensor) not in known.tensors:
                self.history.pop(prefix + named.name, None)  # an earlier model's, now gone
        self.model_tensors()
        return True

    def adopt_permanently(self, module: nn.Module) -> None:
        """`adopt`, under names that last as long as the module does.

        The module may be traced from another model, or share its parts. That model may be freed at any time, or exist
        on some ranks only, so it is forgotten until its next use.
        """
        self.adopt(module)
        known, own = self.model_tensors(), ModelTensors(self._claims).add(module)
        naming = {named.model for named in known if id(named.tensor) in own.tensors}
        roots = (root for index in naming if (root := self._roots[index][0]()) is not None)
        names = [named.name for named in known if named.model in naming]
        borrowed = any(id(module) not in ModelTensors().add(root).modules for root in roots)
        if borrowed and not any(self.history[name].synced for name in names):
            self._roots = [each for index, each in enumerate(self._roots) if index not in naming]
            self._members.clear()
            self._outline = None
            for name in names:
                del self.history[name]
            self.adopt(module)

    def forget(self, module: nn.Module) -> None:
        """A sharded module takes this one's place, and its names. It is followed anew if it is used again."""
        if self.is_root(module):
            self._roots = [each for each in self._roots if each[0]() is not module]
            self._members.clear()
            self._outline = None

    def adopt_owners(self, parameters: Iterable[Tensor]) -> None:
        wanted = {id(parameter) for parameter in parameters}
        # No list of all modules may be left, since `adopt` collects the models that are no longer in use.
        for module in [each for each in list(self._alive.values()) if _owns(each, wanted)]:
            self.adopt(module)

    def adopt_unused(self) -> None:
        """If no optimizer or call has shown which model is trained, follow every one that could be."""
        if not self._roots:
            self.adopt_owners(
                [
                    p
                    for each in self._alive.values()
                    for p in vars(each).get("_parameters", {}).values()
                    if p is not None and p.requires_grad
                ]
            )

    def _topmost(self, module: nn.Module) -> nn.Module:
        parents: dict[int, list[nn.Module]] = defaultdict(list)
        for parent in list(self._alive.values()):
            for child in vars(parent).get("_modules", {}).values():
                parents[id(child)].append(parent)
        # Breadth first, so the last ancestor that is no wrapper is the highest.
        ancestors, seen = [module], {id(module)}
        for ancestor in ancestors:
            fresh = [parent for parent in parents[id(ancestor)] if id(parent) not in seen]
            ancestors += fresh
            seen.update(map(id, fresh))
        needed = (  # only FSDP's wrapper knows how the module in it is sharded
            each
            for each in reversed(ancestors)
            if wrapped_by(each) is None or any(any(claims(each)) for claims in self._claims)
        )
        return next(needed, module)


def _owns(module: nn.Module, wanted: set[int]) -> bool:
    return any(id(parameter) in wanted for parameter in vars(module).get("_parameters", {}).values())


def _shardings(model_tensors: ModelTensors) -> list[Sharding]:
    found: dict[object, Sharding] = {}
    for named in model_tensors:
        if (shard := named.shard) is not None:
            new = Sharding(by=shard.by, ranks=shard.ranks, replicas=shard.replicas, boxes={}, flat=shard.box.flat)
            found.setdefault((new.by, new.ranks, new.replicas, new.flat), new).boxes[named.name] = shard.box.ranges
    return list(found.values())
