"""TorchRec: finds the sharded collections that are in use, and hands their lookups and tables to the other hooks."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any

from msgspec import Struct
from torch import Tensor, nn

from rig.hooks import frames
from rig.hooks.adapters.adapter import Adapter
from rig.hooks.adapters.torchrec_columns import ColumnHooks
from rig.hooks.adapters.torchrec_lookups import FAMILIES, UNSEEN, Batch, Lookup, LookupHooks, Route
from rig.hooks.adapters.torchrec_sharding import ShardingHooks
from rig.hooks.adapters.torchrec_tables import COLLECTIONS, KeptTable, Table, tables_of, unknown_version
from rig.hooks.model_tensors import submodules, torchrec_kind, torchrec_kind_of_class
from rig.hooks.recorder import around, is_off
from rig.hooks.shards import Claim
from rig.patching import Function, Patches
from rig.store.events import KeysReordered, Restored

_WHAT = "TorchRec's tables"
_MODULES = {"ShardedEmbeddingBagCollection": "embeddingbag", "ShardedEmbeddingCollection": "embedding"}


class _Call(Struct):
    """It is kept in TorchRec's context, since a pipeline sends the ids of a batch some steps before the lookup."""

    batch: Batch | None = None
    keys: list[str] = []
    unchecked: str | None = UNSEEN
    lookup: Lookup | None = None


class TorchRecAdapter(Adapter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._lookups, self._sharding = LookupHooks(*args), ShardingHooks(*args)
        self._columns = ColumnHooks(self._recorder)
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._paths: weakref.WeakKeyDictionary[nn.Module, tuple[int, str]] = weakref.WeakKeyDictionary()
        # By collection: its tables, as they were after so many walks of the models.
        self._kept: weakref.WeakKeyDictionary[nn.Module, tuple[int, dict[str, KeptTable]]] = weakref.WeakKeyDictionary()
        self._in_use, self._inventory = False, 0

    @staticmethod
    def claims(module: nn.Module) -> Iterator[Claim]:
        if torchrec_kind(module) == "sharded":
            yield from (Claim(table.holder, "weight", table.shard) for table in tables_of(module)[0].values())

    def install(self, patches: Patches) -> None:
        patches.after_import("torchrec", lambda _: self._patch(patches))  # it sets its version last

    def _patch(self, patches: Patches) -> None:
        def patch_if_known(patch: Any, module: ModuleType) -> None:
            if not unknown_version():
                patch(patches, module)

        def patch_once_loaded(name: str, patch: Any) -> None:
            patches.after_import(f"torchrec.{name}", partial(patch_if_known, patch))

        for kind, name in _MODULES.items():
            patch_once_loaded(f"distributed.{name}", partial(self._patch_collection, kind))
        patch_once_loaded("distributed.model_parallel", self._patch_model)
        patch_once_loaded("optim.keyed", self._patch_optimizer)
        patch_once_loaded("modules.embedding_modules", self._sharding.patch_unsharded)
        patch_once_loaded("sparse.jagged_tensor", self._columns.patch)

    def matches(self, kind: type) -> bool:
        return torchrec_kind_of_class(kind) in ("sharded", "fused")

    def before_forward(self, module: nn.Module) -> None:
        if id(module) not in self._seen:
            with self._recorder.observing(_WHAT, *FAMILIES):
                self._report_unread(module, self._models.path_of(module))

    def before_backward(self) -> None:
        if self._in_use:
            self._columns.journal()

    def before_update(self) -> None:
        """Finds the collections that ran where there are no hooks."""
        if not self._in_use or self._inventory == self._models.inventories:
            return
        self._inventory = self._models.inventories
        for path, module in self._models.model_tensors().modules.values():
            if torchrec_kind(module) == "sharded" and module not in self._paths:
                if id(module) not in self._seen:
                    self._report_unread(module, path)
                if getattr(module, "_input_dists", None):  # its first call builds them
                    self._lookups.report_unchecked(self._tables(module, path), UNSEEN)

    def _patch_collection(self, kind: str, patches: Patches, module: ModuleType) -> None:
        """Pipelines call these themselves, and not `forward`."""
        collection, self._in_use = getattr(module, kind), True
        self._sharding.patch_sharded(patches, collection, COLLECTIONS[kind])
        around(patches, collection, "input_dist", self._input_dist)
        around(patches, collection, "compute", self._compute)
        around(patches, collection, "output_dist", self._output_dist)
        around(patches, collection, "compute_and_output_dist", self._compute_and_output_dist)

    def _patch_model(self, patches: Patches, module: ModuleType) -> None:
        around(patches, module.DistributedModelParallel, "load_state_dict", self._load_weights)

    def _patch_optimizer(self, patches: Patches, module: ModuleType) -> None:
        around(patches, module.KeyedOptimizer, "load_state_dict", self._load_state)

    def _input_dist(self, original: Function, module: Any, context: Any, features: Any) -> Any:
        awaitable = original(module, context, features)
        with self._recorder.observing(_WHAT, *FAMILIES):
            context._rig_call = call = _Call()
            if not hasattr(features, "variable_stride_per_key"):
                call.unchecked = f"their input is a {type(features).__name__}"
            else:
                call.batch, call.keys, call.unchecked = Batch.of(features), list(features.keys()), None
                if features.variable_stride_per_key():
                    call.unchecked = "their features have different batch sizes"
        return awaitable

    def _compute_and_output_dist(self, original: Function, module: Any, context: Any, inputs: Any) -> Any:
        return self._follow_output(module, context, self._compute(original, module, context, inputs))

    def _compute(self, original: Function, module: Any, context: Any, inputs: Any) -> Any:
        lookup = None
        with self._recorder.observing(_WHAT, *FAMILIES):
            context._rig_call = call = getattr(context, "_rig_call", None) or _Call()
            call.lookup = lookup = self._begin(module, call)
        with nullcontext() if lookup is None else self._lookups.following_kernels(lookup):
            return original(module, context, inputs)

    def _output_dist(self, original: Function, module: Any, context: Any, outputs: Any) -> Any:
        return self._follow_output(module, context, original(module, context, outputs))

    def _begin(self, module: Any, call: _Call) -> Lookup | None:
        self._models.adopt(module)
        if self._paths.get(module, (None,))[0] != self._models.inventories:
            self._models.journal(self._models.model_tensors())
            self._paths[module] = self._models.inventories, self._models.path_of(module)
        if not (tables := self._tables(module, self._paths[module][1])):
            return None
        self._sharding.before_lookup(tables)
        lookup = Lookup(tables, {}, frames.caller(), uncompared=call.unchecked or _uncompared(module, tables))
        if call.batch is not None:
            call.batch.move_to_current_stream()
            self._route(module, lookup, call.batch, call.keys)
        if self._recorder.sampled:
            self._lookups.check_ids(lookup)
        if call.unchecked:
            self._lookups.report_unchecked(tables, call.unchecked)
        return lookup

    def _route(self, module: Any, lookup: Lookup, batch: Batch, keys: list[str]) -> None:
        """The collection takes each feature from the position that it had in the first batch."""
        shardings = getattr(module, "_embedding_shardings", None) or module._sharding_type_to_sharding.values()
        features = [feature for sharding in shardings for feature in sharding.feature_names()]
        positions = dict(zip(features, module._features_order or range(len(features)), strict=True))
        names, moved = {table.config.name: name for name, table in lookup.tables.items()}, None
        for key, (config, feature) in _outputs(module).items():
            if (name := names.get(config.name)) is not None:
                at, pooling = positions[feature], config.pooling.name if hasattr(config, "pooling") else "NONE"
                lookup.routes[key] = Route(name, batch.bags(at, pooling, getattr(module, "_is_weighted", False)))
                if keys[at] != feature:
                    moved = moved or KeysReordered(name=name, feature=feature, key=keys[at], where=lookup.where)
        if moved:
            self._recorder.emit(moved)

    def _follow_output(self, module: Any, context: Any, awaitable: Any) -> Any:
        """Waiting here would undo the overlap."""
        call, collection = vars(context).pop("_rig_call", None), weakref.ref(module)

        def arrived(output: Any) -> Any:
            if not is_off():
                with self._recorder.observing(_WHAT, *FAMILIES):
                    self._arrived(collection(), call.lookup, output)
            return output

        if call is not None and call.lookup is not None:
            awaitable.callbacks.append(arrived)
        return awaitable

    def _arrived(self, module: Any, lookup: Lookup, output: Any) -> None:
        if isinstance(output, dict):
            self._lookups.follow_output(lookup, [(each.values(), {key: slice(None)}) for key, each in output.items()])
            return
        columns, start = {}, 0
        for key, width in zip(output._keys, output.length_per_key(), strict=True):
            columns[key], start = slice(start, start + width), start + width
        self._lookups.follow_output(lookup, [(output._values, columns)])
        if module is not None:
            self._columns.follow(module, self._paths[module][1] or type(module).__name__, output, [*_outputs(module)])

    def _tables(self, module: nn.Module, path: str) -> dict[str, Table]:
        """By the user's name. The tables of a collection inside another sharded module are not followed."""
        walks, kept = self._kept.get(module, (None, {}))
        tables = {name: table for name, each in kept.items() if (table := each.table()) is not None}
        if walks != self._models.walks or len(tables) < len(kept):
            tables = {_name(module, path, name): table for name, table in tables_of(module)[0].items()}
            tables = {name: table for name, table in tables.items() if self._models.history[name].shard is not None}
            self._kept[module] = self._models.walks, {name: KeptTable(table) for name, table in tables.items()}
        return tables

    def _report_unread(self, module: nn.Module, path: str) -> None:
        self._seen.update({id(each): each for _, each in submodules(module, "")})
        parameters, (_, reasons) = _registered(module, f"{path}." if path else ""), tables_of(module)
        if "" in reasons:
            unread = dict.fromkeys(parameters or [path or type(module).__name__], reasons[""])
        else:
            unread = {_name(module, path, name): reason for name, reason in reasons.items()}
        self._models.skipped[module] = {id(each) for name, each in parameters.items() if name in unread}
        for name, reason in unread.items():
            self._recorder.unchecked(FAMILIES, name, reason)

    def _load_weights(self, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        """It loads the dense modules without `nn.Module.load_state_dict`."""
        result = original(model, *args, **kwargs)
        with self._recorder.observing("a restored model", "step"):
            self._models.adopt(model)
            missing, named = set(result.missing_keys), self._models.model_tensors()
            loaded = {id(each) for name, each in model.named_parameters() if name not in missing}
            names = [each.name for each in named if id(each.tensor) in loaded and each.shard is None]
            self._recorder.emit(Restored(what="weights", names=names, where=frames.caller()))
        return result

    def _load_state(self, original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A keyed optimizer loads in place. It has other objects for the fused tables, under the tables' names."""
        result = original(optimizer, *args, **kwargs)
        with self._recorder.observing("a restored optimizer", "step"):
            self._lookups.state_read.clear()
            state = optimizer.state
            loaded = {mark for key, each in optimizer.params.items() if state.get(each) for mark in (key, id(each))}
            parameters = self._models.parameters().items()
            names = [name for name, each in parameters if loaded & {id(each), name, name.partition(".")[2]}]
            self._recorder.emit(Restored(what="state", names=names, where=frames.caller()))
        return result


def _name(module: nn.Module, path: str, table: str) -> str:
    return f"{path}.{COLLECTIONS[type(module).__name__]}.{table}.weight".removeprefix(".")


def _outputs(module: Any) -> dict[str, tuple[Any, str]]:
    """The table and the feature of each key of the output, in the order that they have without sharding."""
    pairs = [(config, feature) for config in module._table_name_to_config.values() for feature in config.feature_names]
    uses = Counter(feature for _, feature in pairs)
    return {
        feature if uses[feature] == 1 else f"{feature}@{config.name}": (config, feature) for config, feature in pairs
    }


def _uncompared(module: Any, tables: dict[str, Table]) -> str | None:
    if module.qcomm_codecs_registry:
        return "quantised collectives change its gradient on purpose"
    if getattr(module, "_is_weighted", False) and any(each.config.pooling.name == "MEAN" for each in tables.values()):
        return "torch does not define the mean of a weighted bag"
    return None


def _registered(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """The parameters under their names in the `state_dict`. Private children hold the same tables, batched."""
    found: dict[str, Tensor] = {prefix + name: each for name, each in module._parameters.items() if each is not None}
    for name, child in module._modules.items():
        if child is not None and not (name.startswith("_") and torchrec_kind(child) in ("fused", "internal")):
            found |= _registered(child, f"{prefix}{name}.")
    return found
