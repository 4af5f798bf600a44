"""For `rig check`: records what an index and a token mean on this rank, so that the ranks can be compared.

Unlike the hooks, this runs the script's code, and so it reads the dataset only when training is over.
"""

import inspect
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rig import containers
from rig.hooks import frames
from rig.hooks.meter import is_only_rank
from rig.hooks.model_tensors import is_readable
from rig.hooks.recorder import Recorder, paused
from rig.sparse.fingerprints import fingerprint
from rig.store.events import Probed, SampleField, Vocabulary

_SAMPLES = 48
_SECONDS = 3.0
_IDS = 16  # of each sample
_FEWEST_TOKENS, _TOKENS, _SEARCHED = 3, 256, 200_000
_MOST_OBJECTS = 2000


class _WithoutCollectives(TorchDispatchMode):
    """The other ranks would not take part."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("it makes a collective")
        return func(*args, **(kwargs or {}))


def probe_dataset(recorder: Recorder, dataset: Any, collate: Callable[[Any], Any] | None) -> None:
    """Each sample is read twice. A field that differs between the two is random, and is left out."""
    fields: dict[str, SampleField] = defaultdict(SampleField)
    random, deadline, indices = set[str](), time.monotonic() + _SECONDS, list[int]()
    try:
        with paused(), _WithoutCollectives():  # type: ignore[no-untyped-call]
            for index in range(0, size := len(dataset), max(1, size // _SAMPLES)):
                first, second = (dict(_fields(dataset, collate, index)) for _ in range(2))
                random.update(path for path in first.keys() | second.keys() if first.get(path) != second.get(path))
                for path, (digest, ids) in first.items():
                    fields[path].fingerprints.append(digest)
                    fields[path].ids.append(ids)
                indices.append(index)
                if time.monotonic() > deadline:
                    break
    except Exception as error:
        reason = f"reading a sample again raised {type(error).__name__}"
        recorder.unchecked("data", "whether an index gives the same sample on every rank", reason)
        return
    kept = {path: each for path, each in fields.items() if path not in random and len(each.ids) == len(indices)}
    recorder.emit(Probed(size=size, fields=kept))


def _fields(
    dataset: Any, collate: Callable[[Any], Any] | None, index: int
) -> Iterator[tuple[str, tuple[str, list[int]]]]:
    sample = dataset[index] if collate is None else collate([dataset[index]])
    for path, tensor in _tensors(sample, "batch"):
        values = tensor.detach().cpu()
        is_ids = values.layout is torch.strided and values.dtype in (torch.int32, torch.int64)
        yield path, (fingerprint(values)[:12], values.flatten()[:_IDS].tolist() if is_ids else [])


def _tensors(value: Any, path: str, depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if is_readable(value):
            yield path, value
    elif depth:
        for key, member in islice(containers.members(value, any_object=True) or (), 32):
            if isinstance(key, str | int):
                yield from _tensors(member, f"{path}[{key!r}]", depth - 1)


def journal_vocabularies(recorder: Recorder) -> None:
    """The dicts from tokens to consecutive ids that the user's code on the stack can reach."""
    if is_only_rank():
        return
    with recorder.observing("the script's vocabularies", "data"):
        found, seen = deque((name, value, 3) for name, value in _variables()), set[int]()
        while found and len(seen) < _MOST_OBJECTS:
            name, value, depth = found.popleft()
            if id(value) in seen or issubclass(type(value), Tensor | str | int | float | type):
                continue
            seen.add(id(value))
            if issubclass(type(value), dict) and (event := _vocabulary(name, value)):
                recorder.emit(event)
            elif depth:
                found += ((path, each, depth - 1) for path, each in _inside(name, value))


def _variables() -> Iterator[tuple[str, Any]]:
    for frame in frames.stack():
        if frames.owner(frame.f_code.co_filename) == "user":
            own = frame.f_locals
            yield from (item for item in [*own.items(), *frame.f_globals.items()] if not item[0].startswith("__"))
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(own) is dict:
                # Before Python 3.13 this is a copy that the frame keeps, and that would keep this step's tensors alive.
                for name in [name for name, each in own.items() if issubclass(type(each), Tensor)]:
                    del own[name]


def _inside(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) in (list, tuple, dict) and len(value) <= 32:
        items = value.items() if type(value) is dict else enumerate(value)
        yield from ((f"{name}[{key!r}]", each) for key, each in items if isinstance(key, str | int))
    elif not inspect.ismodule(value) and not inspect.isroutine(value):
        attributes = inspect.getattr_static(value, "__dict__", None) and object.__getattribute__(value, "__dict__")
        yield from ((f"{name}.{key}", each) for key, each in islice(dict(attributes or {}).items(), 64))


def _vocabulary(name: str, mapping: dict[Any, Any]) -> Vocabulary | None:
    if len(mapping) < _FEWEST_TOKENS or any(type(each) is not int for each in islice(dict.values(mapping), _SEARCHED)):
        return None
    items = list(islice(dict.items(mapping), _SEARCHED))
    ids = {each for _, each in items}
    if len(ids) < len(items) or (len(items) == len(mapping) and max(ids) - min(ids) >= len(ids) + 2):
        return None
    named = ((key, each) for key, each in items if isinstance(key, str | bytes | int | tuple))
    keyed = sorted((xxhash.xxh32_hexdigest(repr(key).encode()), each) for key, each in named)
    by_text = isinstance(items[-1][0], str | bytes)
    return Vocabulary(name=name, rows=max(ids) + 1, ids=dict(keyed[:_TOKENS]), by_text=by_text)
