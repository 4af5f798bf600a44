"""Follows each lookup in a sharded collection: the bags that a rank sends, and the gradient that the owners receive."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from rig.hooks.adapters.torchrec_tables import Table
from rig.hooks.adapters.torchrec_updates import FusedUpdate
from rig.hooks.clock import Clock
from rig.hooks.model_tensors import coarsest
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, is_off
from rig.hooks.shard_reductions import ShardReductions
from rig.sparse import bags
from rig.sparse.bags import Bags
from rig.sparse.reads import as_sketch
from rig.store.events import OutOfRange, Sketch, Updated, Updating

FAMILIES = ("step", "gradient", "reduction")
UNSEEN = "they ran where no hook can run"
_WHAT = "TorchRec's lookups"


class Batch(Struct):
    """A copy of a KeyedJaggedTensor: the kernel overwrites ids that are out of range, and a pipeline may free them."""

    ids: Tensor
    lengths: Tensor
    weights: Tensor | None
    stride: int
    starts: list[int]  # of each key's ids, then the end

    @classmethod
    def of(cls, features: Any) -> "Batch":
        """TorchRec has asked for `length_per_key` by now, so that does not wait for a GPU."""
        weights, starts = features.weights_or_none(), [0, *accumulate(features.length_per_key())]
        weights = weights.detach().clone() if weights is not None and weights.is_floating_point() else None
        ids, lengths = (each.to(torch.int64, copy=True) for each in (features.values(), features.lengths()))
        return cls(ids, lengths.view(-1), weights, features.stride(), starts)

    def bags(self, key: int, pooling: str, weighted: bool = True) -> Bags:
        own = slice(self.starts[key], self.starts[key + 1])
        if pooling == "NONE":
            return Bags(self.ids[own])
        weights = self.weights[own] if weighted and self.weights is not None else None
        return Bags(self.ids[own], self.lengths[key * self.stride :][: self.stride], weights, pooling == "MEAN")

    def move_to_current_stream(self) -> None:
        """A pipeline has made the copy on a side stream, and has waited for that."""
        for each in (self.ids, self.lengths, self.weights):
            if each is not None and each.is_cuda:
                each.record_stream(torch.cuda.current_stream(each.device))


class Route(Struct):
    """What one key of the collection's output was made from."""

    name: str  # of the table
    bags: Bags


class Lookup(Struct):
    """One call of a collection. The graph's hooks hold it, so it is emptied when the graph's own tensors are freed."""

    tables: dict[str, Table]  # by the user's name
    routes: dict[str, Route]  # by the output's key
    where: str | None
    # By the id of a fused kernel: its input, and its learning rate. Backward uses the rate that forward had.
    received: dict[int, tuple[Batch, float]] = {}
    uncompared: str | None = None  # why the senders' gradients cannot be compared with the owners'


class _Pass:
    """What one backward pass has done. Only its callback holds it, so it is gone if the pass raises."""

    def __init__(self) -> None:
        self.lookups: dict[int, Lookup] = {}
        self.senders: set[int] = set()  # the lookups whose output got a gradient
        self.sent: dict[str, list[Sketch]] = defaultdict(list)
        self.delivered: dict[str, list[Sketch]] = defaultdict(list)
        self.repeats: dict[str, list[int]] = defaultdict(list)
        self.dtypes: dict[str, set[torch.dtype]] = defaultdict(set)
        self.updates: dict[str, FusedUpdate] = {}
        self.failed = False


class LookupHooks:
    def __init__(self, recorder: Recorder, models: Models, clock: Clock) -> None:
        self._recorder, self._meter, self._models, self._clock = recorder, recorder.meter, models, clock
        self._reductions = ShardReductions(recorder, models, "TorchRec")
        self._passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()  # by graph task
        self.state_read: weakref.WeakSet[Any] = weakref.WeakSet()  # of these tables, since they were built or loaded

    def check_ids(self, lookup: Lookup) -> None:
        """The kernel takes any other id for 0, and a row-wise table for some other row."""
        routes, where = [route for route in lookup.routes.values() if len(route.bags.ids)], lookup.where
        tables = [(route.name, lookup.tables[route.name].config.num_embeddings) for route in routes]

        def first(ranges: list[list[int]]) -> OutOfRange | None:
            for (name, rows), (low, high) in zip(tables, ranges, strict=True):
                if low < 0 or high >= rows:
                    return OutOfRange(name=name, id=low if low < 0 else high, rows=rows, where=where)
            return None

        if routes:
            ranges = torch.stack([end for route in routes for end in torch.aminmax(route.bags.ids)]).view(-1, 2)
            self._recorder.emit(self._meter.derive(first, self._meter.read(ranges)))

    @contextmanager
    def following_kernels(self, lookup: Lookup) -> Iterator[None]:
        kernels = {id(each.kernel): each.kernel for each in lookup.tables.values() if each.kernel and each.shard.fused}
        with ExitStack() as handles:
            for kernel in kernels.values():
                handles.enter_context(kernel.register_forward_hook(partial(self._after_kernel, lookup)))
            yield
        if len(lookup.received) < len(kernels):
            lookup.uncompared = lookup.uncompared or UNSEEN
            self.report_unchecked(lookup.tables, lookup.uncompared)

    def report_unchecked(self, names: Iterable[str], reason: str) -> None:
        """A fused table is then taken to be trained, since nothing else would show that."""
        for name in names:
            self._recorder.unchecked(FAMILIES, f"the lookups in {name}", reason)
            if self._models.is_fused(name):
                history = self._models.history[name]
                history.updates, history.reached, history.ever_applied = history.updates or 1, True, True

    def follow_output(self, lookup: Lookup, outputs: list[tuple[Tensor, dict[str, slice]]]) -> None:
        """Each tensor comes with the columns of each key in it."""
        for values, columns in outputs:
            self._on_gradient(values, lookup, partial(self._send, columns))

    def _after_kernel(self, lookup: Lookup, kernel: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        if is_off():
            return
        with self._recorder.observing(_WHAT, *FAMILIES):
            if not inputs[0].variable_stride_per_key():
                lookup.received[id(kernel)] = Batch.of(inputs[0]), kernel.emb_module.get_learning_rate()
                self._on_gradient(output, lookup, partial(self._receive, id(kernel)))

    def _on_gradient(self, tensor: Tensor, lookup: Lookup, read: Any) -> None:
        """A node's pre-hook comes after the script's hooks on the tensor, and only if the pass goes on from there."""
        output = tensor.output_nr

        def hook(gradients: tuple[Tensor | None, ...]) -> None:
            if not is_off():
                current = self._current()
                failed, current.failed = current.failed, True
                with self._recorder.observing(_WHAT, *FAMILIES):
                    self._enter(current, lookup)
                    if self._recorder.sampled and (gradient := gradients[output]) is not None:
                        read(current, lookup, gradient)
                    current.failed = failed

        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(hook)

    def _current(self) -> _Pass:
        """`torch.autograd.grad` updates fused tables too, so the engine itself must say when the pass ends."""
        if (current := self._passes.get(task := torch._C._current_graph_task_id())) is None:
            self._passes[task] = current = _Pass()
            queue = torch.autograd.Variable._execution_engine.queue_callback
            finish = partial(self._finish, current, torch._C._autograd._get_current_graph_task_keep_graph())
            queue(partial(queue, finish))  # after the callbacks that DDP has yet to queue
        return current

    def _enter(self, current: _Pass, lookup: Lookup) -> None:
        if id(lookup) not in current.lookups:
            for name, table in lookup.tables.items() if self._recorder.sampled else ():
                if name not in current.dtypes:
                    earlier = self._models.history[name].local_gradient(table.holder.get_parameter("weight"))
                    self._reductions.begin(name, earlier, anew=True)
                    current.dtypes[name].add(table.coarsest)
            current.lookups[id(lookup)] = lookup

    def _send(self, columns: dict[str, slice], current: _Pass, lookup: Lookup, gradient: Tensor) -> None:
        current.senders.add(id(lookup))
        for key in () if lookup.uncompared else columns.keys() & lookup.routes.keys():
            name, sent = lookup.routes[key].name, lookup.routes[key].bags
            current.sent[name].append(self._sketch(sent.ids, sent.terms(gradient[:, columns[key]])))
            current.dtypes[name].add(gradient.dtype)
            if not (table := lookup.tables[name]).shard.fused:  # its gradient is summed in its own dtype
                current.repeats[name].append(self._meter.read(bags.most_repeats(sent.ids, table.shard.box.shape[0])))

    def _receive(self, kernel: int, current: _Pass, lookup: Lookup, gradient: Tensor) -> None:
        """The kernel's backward, which is the update, comes next."""
        batch, rate = lookup.received[kernel]
        for name, table in lookup.tables.items():
            if id(table.kernel) != kernel or not table.shard.box.numel:
                continue
            [(top, bottom)] = table.shard.box.ranges[0]
            rows, terms = _received(table, batch, gradient)
            own = rows if len(table.places) == 1 else rows % (bottom - top)
            current.delivered[name].append(self._sketch(own + top if top else own, terms))
            if name not in current.updates:
                current.updates[name] = FusedUpdate(name, table, self._models.history[name], self._recorder, rows, rate)
                if table.holder not in self.state_read or current.updates[name].before.period == 1:
                    self.state_read.add(table.holder)
                    current.updates[name].read_whether_fresh()
            current.updates[name].add(rows, terms)

    def _sketch(self, rows: Tensor, terms: Tensor) -> Sketch:
        return self._meter.derive(as_sketch, self._meter.read(bags.sketch(rows, terms)))

    def _finish(self, current: _Pass, keeps_graph: bool) -> None:
        lookups = list(current.lookups.values())
        fused = {name: None for each in lookups for name, table in each.tables.items() if table.shard.fused}
        with self._recorder.observing(_WHAT, *FAMILIES):
            if self._recorder.sampled and not current.failed:
                self._journal_reductions(current)
                self._journal_updates(list(current.updates.values()), lookups[-1].where)
        for history in (self._models.history[name] for name in fused):
            history.updates, history.reached, history.ever_applied = history.updates + 1, True, True
        if fused:
            self._models.updated_in_backward.update(fused)
            self._clock.after_fused_update()
        for lookup in () if keeps_graph else lookups:
            lookup.tables, lookup.routes, lookup.received = {}, {}, {}

    def _journal_reductions(self, current: _Pass) -> None:
        reasons = {
            name: reason
            for key, lookup in current.lookups.items()
            if (reason := lookup.uncompared or (key not in current.senders and "no gradient was seen at its output"))
            for name in lookup.tables
        }
        for name, dtypes in current.dtypes.items():
            if name in reasons:
                self._recorder.unchecked("reduction", name, reasons[name])
            else:
                dtype = coarsest(*dtypes)
                repeats = self._meter.derive(sum, current.repeats[name])
                self._reductions.complete(name, current.sent[name], current.delivered[name], dtype, repeats)
        self._reductions.receive()

    def _journal_updates(self, updates: list[FusedUpdate], where: str | None) -> None:
        for optimizer in dict.fromkeys(each.optimizer for each in updates):
            own = [each for each in updates if each.optimizer == optimizer]
            for group, update in enumerate(own):
                update.before.group = group
                if reason := update.unpredictable:
                    self._recorder.unchecked("step", f"how far the rows of {update.before.name} move", reason)
            befores, groups = [each.before for each in own], [each.settings for each in own]
            updating = Updating(optimizer=optimizer, groups=groups, parameters=befores, where=where)
            updated = Updated(parameters=[each.finish() for each in own])
            self._recorder.emit(updating)
            self._recorder.emit(updated)


def _received(table: Table, batch: Batch, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that all ranks looked up in this rank's shards, which lie one below the other, and their terms."""
    kernel, box = table.kernel.emb_module, table.shard.box
    pooling, height, all_rows, all_terms = kernel.pooling_mode.name, box.sizes[0], [], []
    columns = [0, *accumulate(kernel.embedding_specs[place][1] for place in kernel.feature_table_map)]
    for key, place in enumerate(kernel.feature_table_map):
        if place in table.places:
            received, shard = batch.bags(key, pooling), table.places.index(place)
            own = (
                gradient[batch.starts[key] : batch.starts[key + 1]]
                if pooling == "NONE"
                else gradient[:, columns[key] : columns[key + 1]]
            )
            rows = received.ids.where(received.ids.clamp(0, height - 1) == received.ids, 0)
            all_rows.append(rows + shard * height if shard else rows)
            all_terms.append(received.terms(own, box.ranges[1][shard][0]))
    return (all_rows[0], all_terms[0]) if len(all_rows) == 1 else (torch.cat(all_rows), torch.cat(all_terms))
