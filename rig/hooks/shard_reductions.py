"""Sketches the gradients that a sharding wrapper sends, and the shards that it adds to `.grad` in return."""

from collections.abc import Iterable
from functools import lru_cache

import torch
import xxhash
from msgspec import Struct
from torch import Tensor

from rig.hooks import frames, light
from rig.hooks.meter import is_only_rank
from rig.hooks.model_tensors import coarsest, is_readable
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder
from rig.sparse.boxes import Box
from rig.sparse.reads import Read, as_sketch
from rig.sparse.sketches import NOTHING
from rig.store.events import Packed, Reduced, ReducedBy, Reduction, Sketch, Slicing

_SAMPLED = 4096  # values of a tensor
Sent = tuple[str, Tensor, Box, torch.dtype]  # a name, its gradient, the box of that, and the dtype of the reduction


class _Open(Struct):
    """A reduction whose result has not been read yet."""

    share: int | None
    before: Sketch  # of the shard's gradient from earlier passes
    sent: list[Sketch] = []
    box: Box | None = None
    dtype: torch.dtype = torch.float32
    factor: float = 1.0
    complete: bool = False
    readable: bool = True  # every pass was sketched
    delivered: list[Sketch] = []  # of what the shard has received outside `.grad`
    repeats: int | None = None  # the most terms of one value, if that is not the number of passes


class ShardReductions:
    def __init__(self, recorder: Recorder, models: Models, by: ReducedBy) -> None:
        self._recorder, self._models, self._by = recorder, models, by
        self._open: dict[str, _Open] = {}
        self._count = 0  # in this step
        recorder.on_step.append(self._reset)

    def journal_packing(self, ranks: tuple[int, ...], names: list[str]) -> None:
        """At once, since the collective may never return."""
        if self._recorder.sampled and len(ranks) > 1:
            self._recorder.tell(Packed(group=_fingerprint_of(ranks), names=names))

    def begin(self, name: str, earlier: Tensor | None, anew: bool) -> None:
        """For a wrapper that takes the shard's `earlier` gradient out of `.grad` during backward.

        With `anew`, what it is about to send includes the results of its reductions so far.
        """
        if not is_only_rank() and (anew or name not in self._open):
            shard, share = self._models.history[name].shard, self._share(name)
            if earlier is not None and shard is not None and self._recorder.sampled:
                self._open[name] = _Open(share, self._recorder.meter.sketch(earlier, shard.box, share))
            else:
                self._open[name] = _Open(share, NOTHING)

    def send(self, gradients: list[Sent], factor: float, complete: bool) -> None:
        """They are about to be reduced, to `factor` times the ranks' mean.

        Unless the reduction is `complete`, the wrapper holds the result back, and adds a later pass to it.
        """
        if is_only_rank():
            return
        meter, sampled, reads, targets = self._recorder.meter, self._recorder.sampled, [], []
        for name, gradient, box, dtype in gradients:
            if (opened := self._open.get(name)) is None:
                self._open[name] = opened = _Open(self._share(name), NOTHING)
                if sampled and (earlier := self._read_shard(name, opened.share)).tensors:
                    reads.append(earlier)
                    targets.append((opened, True))
            opened.box, opened.dtype, opened.factor, opened.complete = box, dtype, factor, complete
            opened.readable &= sampled and is_readable(gradient)
            if opened.readable:
                reads.append(Read("sketch", (gradient,), box=box, share=opened.share))
                targets.append((opened, False))
        sketches = meter.measure(reads)
        for index, (opened, is_earlier) in enumerate(targets):
            if is_earlier:
                opened.before = meter.item(sketches, index)
            else:
                opened.sent.append(meter.item(sketches, index))

    def complete(
        self, name: str, sent: list[Sketch], delivered: list[Sketch], dtype: torch.dtype, repeats: int
    ) -> None:
        """In place of `send`, for a gradient that is never formed whole: the sketches of its terms, after `begin`."""
        if (opened := self._open.get(name)) is not None and (shard := self._models.history[name].shard) is not None:
            opened.sent, opened.delivered, opened.repeats = sent, delivered, repeats
            opened.box, opened.dtype, opened.complete = Box.whole(shard.box.shape), dtype, True

    def skip(self, name: str, reason: str) -> None:
        self._open.pop(name, None)
        self._recorder.unchecked("reduction", f"some of {self._by}'s gradients", reason)

    def skip_unreceived(self, reason: str) -> None:
        for name in [name for name, opened in self._open.items() if opened.complete]:
            self.skip(name, reason)

    def receive(self) -> None:
        """The results of all complete reductions are in the shards' `.grad`."""
        meter, histories, received, records = self._recorder.meter, self._models.history, [], []
        for name in [name for name, opened in self._open.items() if opened.complete]:
            opened, shard = self._open.pop(name), histories[name].shard
            if opened.readable and opened.box and shard and (parameter := self._models.parameter(name)) is not None:
                received.append((name, opened, opened.box.key, shard.box, coarsest(opened.dtype, parameter.dtype)))
        sketches = meter.measure(self._read_shard(name, opened.share) for name, opened, *_ in received)
        for index, (name, opened, part, box, dtype) in enumerate(received):
            after = meter.item(sketches, index)
            histories[name].reduced = after, opened.share
            record = Reduction(
                name=name,
                local=meter.derive(_total, opened.sent, NOTHING, dtype),
                reduced=meter.derive(_total, [after, *opened.delivered], opened.before, dtype),
                dtype=str(dtype).removeprefix("torch."),
                size=max(1, box.numel),
                repeats=len(opened.sent) if opened.repeats is None else opened.repeats,
                local_part=part,
                reduced_part=box.key,
                factor=opened.factor,
                share=opened.share,
            )
            records.append(record)
        if records:
            self._count += 1
            self._recorder.emit(Reduced(by=self._by, index=self._count, gradients=records))

    def _share(self, name: str) -> int | None:
        """TorchRec's terms are sketched whole, from the lookups."""
        return None if self._by == "TorchRec" else light.share_of(self._recorder, self._models.history[name], ())

    def _read_shard(self, name: str, share: int | None) -> Read:
        """Without a gradient it has no tensor, and gives the sketch of zeros."""
        parameter, shard = self._models.parameter(name), self._models.history[name].shard
        if shard is None or parameter is None or (gradient := shard.gradient(parameter)) is None:
            return Read("sketch", ())
        return Read("sketch", (shard.local(gradient),), box=shard.box, share=share)

    def _reset(self) -> None:
        self._count = 0


def journal_slicing(recorder: Recorder, whole: Iterable[Tensor], ranks: tuple[int, ...]) -> None:
    """Weights on the meta device have no values."""
    flat = (each.detach().view(-1) for each in whole if is_readable(each) and not each.is_meta and each.is_contiguous())
    if len(ranks) > 1 and (samples := [each[:: 1 + len(each) // _SAMPLED].clone() for each in flat]):
        fingerprint = recorder.meter.derive("".join, recorder.meter.measure([Read("fingerprint", samples)]))
        recorder.emit(Slicing(ranks=ranks, fingerprint=fingerprint, where=frames.caller()))


@lru_cache(256)
def _fingerprint_of(ranks: tuple[int, ...]) -> str:
    return xxhash.xxh3_64_hexdigest(repr(ranks).encode())


def _total(added: list[Sketch], subtracted: Sketch, dtype: torch.dtype) -> Sketch:
    """The norms are all added, since each term's rounding error is in the result."""
    if len(added) == 1 and subtracted == NOTHING:
        return added[0]
    signed = [(1, each) for each in added] + [(-1, subtracted)]
    if any(None in each for _, each in signed):
        return [None] * len(NOTHING)
    projections = [sum(sign * (each[at] or 0.0) for sign, each in signed) for at in range(len(NOTHING) - 1)]
    return as_sketch([*projections, sum(each[-1] or 0.0 for _, each in signed)], exact=dtype == torch.float64)
