"""Reads a rank's shards of a fused table around the update that FBGEMM's kernel makes during backward."""

import math
from enum import Enum
from functools import partial
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from rig.hooks import light
from rig.hooks.adapters.torchrec_tables import Table
from rig.hooks.meter import Pending, Read
from rig.hooks.models import History
from rig.hooks.readings import SWEEP_BYTES, Rows
from rig.hooks.recorder import Recorder
from rig.sparse import bags
from rig.sparse.reads import SHARES
from rig.store.events import AfterUpdate, BeforeUpdate, Fused, Gradient

# The optimizers that move a row by lr * gradient / divisor, where the state after the update gives the divisor.
_PREDICTABLE = {"EXACT_SGD": "SGD", "EXACT_ADAGRAD": "Adagrad", "EXACT_ROWWISE_ADAGRAD": "row-wise Adagrad"}


class FusedUpdate:
    """Of one table in one backward pass. It is built before the kernel's first update, and read after its last."""

    def __init__(
        self, name: str, table: Table, history: History, recorder: Recorder, rows: Tensor, rate: float
    ) -> None:
        """`rows` and `rate` are the first lookup's. The rank's shards count as lying one below the other."""
        meter = recorder.meter
        self._meter, self._box, self._kernel = meter, table.shard.box, table.kernel.emb_module
        self._weights: Tensor = table.holder.get_parameter("weight").detach()
        self._state = _state(table, len(self._weights))
        self._rate = rate
        self._lookups: list[tuple[Tensor, Tensor]] = []
        share = light.share_of(recorder, history, self._weights.shape) if self._weights.nbytes > SWEEP_BYTES else None
        stride = max(1, math.ceil(len(rows) * self._weights[0].nbytes / SWEEP_BYTES))
        stride = stride if share is None else max(1, min(stride * SHARES, len(rows)))
        self._chosen = slice(history.sweep % stride, None, stride)
        self._sample = rows[self._chosen].contiguous()
        self._sampled = self._weights.index_select(0, self._sample)
        self._sweep = Rows.of(self._weights, None, history.sweep, share)
        self._digests, reads = self._sweep.with_digests(self._sweep.read_swept("fingerprint", self._weights))
        self.optimizer = f"fused {_PREDICTABLE.get(kind := self._kernel.optimizer.name, kind)}"
        self.settings = {"lr": f"{self._rate:.7g}"} | _settings(self._kernel)
        self._fused = Fused(given=_given(table), rates=_rates(table))
        self.before = BeforeUpdate(name=name, group=0, period=self._sweep.period, share=share, fused=self._fused)
        readings = meter.measure([*reads, Read("fingerprint", [self._weights], ids=self._sample)])
        self.before.swept = meter.item(readings, 0)
        if len(self._sample):
            self.before.touched = meter.item(readings, -1)
        self.after = AfterUpdate(name=name, weights="", state=dict.fromkeys(self._state, "#"))
        if "ADAM" in kind and "row_counter" not in self._state:  # with that, each row has its own count
            self.after.state["step"] = str(self._kernel.iter_cpu.item())
        if not history.updates:
            self.before.finite = meter.measure_one("finite", self._weights)
        history.sweep, history.read = history.sweep + 1, True

    def read_whether_fresh(self) -> None:
        """This reads the whole state, which the kernel has from the start, filled with zeros."""
        peaks = self._meter.measure(Read("peak", [each]) for each in self._state.values())
        self.before.fresh = self._meter.derive(lambda peaks: all(each == 0 for each in peaks), peaks)

    def add(self, rows: Tensor, terms: Tensor) -> None:
        self._lookups.append((rows, terms))

    def finish(self) -> Pending[AfterUpdate]:
        """Completes `before` too."""
        meter, before, after, sweep = self._meter, self.before, self.after, self._sweep
        rows, terms = (each[0] if len(each) == 1 else torch.cat(each) for each in zip(*self._lookups, strict=True))
        self._fused.lookups, before.gradient = len(self._lookups), Gradient(layout="COO", peak=0, empty=not len(rows))
        if len(rows):
            before.gradient.peak = meter.measure_one("peak", terms[:, -1].contiguous())
        digests, reads = sweep.with_digests(sweep.read_swept("checked", self._weights))
        state = [each for each in self._state.values() if each.shape[:1] == self._weights.shape[:1]]
        if len(self._sample):
            reads.append(Read("checked", [self._weights], ids=self._sample))
            reads += [Read("finite", [each], ids=self._sample) for each in state]
        readings = meter.measure(reads)
        if len(self._sample) and not self.unpredictable:
            after.wrong = meter.derive(self._global, self._first_wrong(rows, terms))
        firsts = meter.first_changed_rows([structs.replace(sweep, touched=rows).digests(self._digests, digests)])
        after.strayed = meter.derive(self._global, firsts)
        return meter.derive(partial(_completed, after), readings)

    @property
    def unpredictable(self) -> str | None:
        """Why the rig cannot tell how far the rows must move."""
        kernel, arguments = self._kernel, self._kernel.optimizer_args
        if kernel.optimizer.name not in _PREDICTABLE:
            return f"the rig does not repeat the arithmetic of {self.optimizer}"
        if arguments.gradient_clipping or arguments.max_norm or arguments.regularization_mode:
            return "the kernel clips, renormalises or decays them"
        if kernel._backward_pre_hooks or kernel._forward_hooks:
            return "a hook on the kernel may change their gradient"
        if any(each.dtype != torch.float32 for each in self._state.values()):
            return "the optimizer's state is rounded"
        return "one backward pass updated them several times" if len(self._lookups) > 1 else None

    def _first_wrong(self, rows: Tensor, terms: Tensor) -> list[int]:
        divisors, none = None, len(self._weights)
        if self._state:
            divisors = self._state["sum"].index_select(0, self._sample).view(len(self._sample), -1)
            divisors.sqrt_().add_(self._kernel.optimizer_args.eps)
        first_columns = [start for start, _ in self._box.ranges[1]]
        update = bags.Update(rows, terms, self._rate, first_columns, self._chosen, self._sampled, divisors)
        return self._meter.derive(lambda row: [row] * (row < none), self._meter.read(update.first_wrong(self._weights)))

    @property
    def _global(self) -> Any:
        """From a list of the rank's rows to the table's. It keeps no tensor alive until a GPU's values arrive."""
        [(start, stop)] = self._box.ranges[0]
        return lambda rows: [start + row % (stop - start) for row in rows if row is not None]


def _completed(after: AfterUpdate, readings: list[Any]) -> AfterUpdate:
    (after.weights, after.finite), *of_sample = readings
    if of_sample:
        (after.touched, finite), *of_state = of_sample
        after.finite = after.finite and finite and all(of_state)
    return after


def _state(table: Table, rows: int) -> dict[str, Tensor]:
    """Like the weights, the states of the rank's shards follow each other in memory."""
    states = table.kernel.emb_module.get_optimizer_state()
    own, height = states[table.places[0]] if states else {}, rows // len(table.places)
    return {
        key: each.detach().as_strided((rows, *each.shape[1:]), each.stride()) if len(each) == height else each.detach()
        for key, each in own.items()
        if key != "iter"
    }


def _settings(kernel: Any) -> dict[str, str]:
    kind = kernel.optimizer.name
    keys = ["eps"] * ("SGD" not in kind) + ["beta1", "beta2"] * ("ADAM" in kind or "LAMB" in kind)
    return {key: f"{getattr(kernel.optimizer_args, key):.7g}" for key in (*keys, "weight_decay")}


def _given(table: Table) -> dict[str, str]:
    given = table.kernel.config.fused_params or {}
    keys = given.keys() & {"optimizer", "learning_rate", "momentum", "weight_decay", "weight_decay_mode"}
    return {key: given[key].name if isinstance(given[key], Enum) else f"{given[key]:.7g}" for key in sorted(keys)}


def _rates(table: Table) -> list[float]:
    """The kernel has one optimizer in `fused_optimizer`, and each of its tables has another."""
    optimizers = [table.kernel.fused_optimizer, *getattr(table.holder.weight, "_in_backward_optimizers", ())]
    rates = (group["lr"] for optimizer in optimizers for group in optimizer.param_groups)
    return [float(rate) for rate in rates if not isinstance(rate, Tensor) or rate.is_cpu]
