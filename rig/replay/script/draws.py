"""Records the results of torch's random functions, or replays them row by row, so that each sample keeps its own."""

import pickle
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rig import devices
from rig.hooks.model_tensors import is_readable
from rig.patching import Function, Patches
from rig.replay.script.feed import Feed

_FUNCTIONS = "rand randn randint rand_like randn_like randint_like bernoulli multinomial normal randperm poisson"
_METHODS = "bernoulli multinomial bernoulli_ uniform_ normal_ random_ exponential_"


class Draws:
    def __init__(self, patches: Patches, feed: Feed, training: Callable[[], bool], depth: Callable[[], int]) -> None:
        """Draws are left alone until `training()`. `depth()` is the number of modules that are running."""
        self._feed, self._training, self._depth, self._counts = feed, training, depth, Counter[str]()
        for owner, names in ((torch, _FUNCTIONS), (Tensor, _METHODS)):
            for name in names.split():
                patches.wrap(owner, name, self._draw)
        patches.wrap(torch, "manual_seed", self._seed)

    def _seed(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        with self._feed.unrecorded():
            return original(*args, **kwargs)

    def _draw(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        feed = self._feed
        if feed.paused or not self._training():
            return original(*args, **kwargs)
        with feed.unrecorded():
            drawn = original(*args, **kwargs)
        site, in_graph = feed.site(lambda trace: trace.draws), torch.is_grad_enabled()
        key = f"{site} #{getattr(original, '__name__', '')}{'' if in_graph else ' without gradients'}"
        if (collating := feed.collating) is not None:  # this key has one draw for each batch of one loader
            collating.draws[key] += 1
            key += f", call {collating.draws[key]} for a batch of {collating.epoch.replace('#', '')}"
        self._counts[key] += 1
        if drawn.layout != torch.strided or drawn.grad_fn is not None or not is_readable(drawn):
            return drawn
        if not feed.source:
            with devices.current.suspended():
                feed.trace.draws.setdefault(key, []).append(_dumps(drawn))
            return drawn
        is_for_chunk = feed.reuses_batches and drawn.dim() and 1 < len(drawn) < feed.batch_size
        if is_for_chunk and in_graph and feed.spec.grouping != "mirrored":  # other samples share a chunk in a replay
            feed.doubts.append(f"the random draw in `{site}` is for a part of a batch")
        is_batch = in_graph and not (feed.batch_size or feed.spec.variables or self._depth())
        resizable = is_batch and not any(drawn is each for each in args)
        is_stack = feed.spec.stacked and feed.batch_size and drawn.dim() and not len(drawn) % feed.batch_size
        views = len(drawn) // feed.batch_size if is_stack else 1
        with devices.current.suspended():
            own = _by_sample(drawn.detach().cpu().clone(), views)
            replayed = self._replayed(own, key, self._counts[key] - 1, resizable, views)
            if replayed is not None and views > 1:
                replayed = replayed.transpose(0, 1).flatten(0, 1)
        if replayed is None:
            feed.doubts += [f"the random draw in `{site}` is not one for each sample"] * in_graph
            return drawn
        if replayed.shape != drawn.shape:
            return replayed.to(devices.current.device_of(drawn)).requires_grad_(drawn.requires_grad)
        with torch.no_grad(), devices.current.suspended():
            return drawn.copy_(replayed)

    def _replayed(self, own: Tensor, key: str, number: int, resizable: bool, views: int) -> Tensor | None:
        """`resizable`: the draw may be the batch itself, such as the positions of random windows in a text."""
        feed, streams = self._feed, [each.draws.get(key, []) for each in self._feed.source]
        if not all(streams):
            return None
        each_time = len(streams[0]) // max(1, sum(len(step.micro_batches) for step in feed.source[0].steps))
        each_time = 1 if feed.collating else each_time
        index, position = divmod(number, each_time or 1)
        loaded: dict[int, list[Tensor]] = {}

        def recorded(batch: int) -> list[Tensor]:
            if batch not in loaded:
                at = batch * (each_time or 1) + position
                loaded[batch] = [_by_sample(_loads(each[at % len(each)]), views) for each in streams]
            return loaded[batch]

        first, *others = recorded(index // feed.spec.ratio if each_time else index)
        shared = all(torch.equal(first, each) for each in others)
        follows_samples = feed.spec.grouping == "shuffled" and own.shape[:1] == (feed.batch_size,)
        if first.shape == own.shape and (feed.spec.grouping == "mirrored" or (shared and not follows_samples)):
            return first
        if not own.dim() or first.dim() != own.dim():
            return None
        rows = feed.rows(lambda batch: list(map(len, recorded(batch))), index, each_micro_batch=bool(each_time))
        if resizable and not shared and len(rows) > len(own):
            own, feed.trace.oversize = own.new_zeros(len(rows), *own.shape[1:]), True
        if len(rows) != len(own):
            return None
        for target, (batch, rank, row) in enumerate(rows):
            value = recorded(batch)[rank][row]
            common = tuple(map(slice, map(min, value.shape, own.shape[1:])))  # the padding differs with the batch
            own[target][common] = value[common]
        return own


def _by_sample(drawn: Tensor, views: int) -> Tensor:
    """For a draw whose rows are several views of the batch, one whole view after the other."""
    return drawn.unflatten(0, (views, -1)).transpose(0, 1) if views > 1 else drawn


def _dumps(tensor: Tensor) -> bytes:
    """Equal draws give equal bytes, which torch's own pickles do not."""
    tensor = tensor.detach().cpu()
    return pickle.dumps((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy())


def _loads(content: bytes) -> Tensor:
    return torch.from_numpy(pickle.loads(content))
