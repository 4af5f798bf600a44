"""Splits a step's events into a template, which steps have in common, and a row of fixed width with their values."""

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, islice
from typing import Any, Literal, Protocol, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from rig.store import events as e
from rig.store.events import Event, Sketch

Templated = (
    e.Phase | e.Loss | e.Fed | e.Inspected | e.Buffers | e.Replicated | e.Packed
    | e.Reduced | e.Rescaled | e.Updating | e.Updated
)  # fmt: skip
"""The events that most steps have. Any other is stored whole, beside the row."""
Section = Literal["exact", "wide", "local", "reduced", "peak", "size", "repeats"]
"""A row's columns, in this order. `exact` has hashes, counters and settings, and `wide` has times and losses."""
Words = NDArray[np.uint64]
Label = tuple[str, str, int]
"""Of an exact column: its key, its parameter if it has one, and its place among the values of one text."""

SKETCH = 5
_SECTIONS: tuple[Section, ...] = get_args(Section)
_DIGEST, _NUMBER = "\0", "\1"  # where a template's text has a value in the row
_MARKED_DIGEST = f"#{_DIGEST}"  # as in an optimizer's state
_MARKS = re.compile(f"[{_DIGEST}{_NUMBER}]")
_DECIMAL = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?")
_HEX = "0123456789abcdef"
_IN_ROW = -1  # in place of a size, and alone in place of a sketch
_EXACT_IN_FLOAT32 = 1 << 24
_ENCODER = msgspec.msgpack.Encoder()
_EVENTS = msgspec.msgpack.Decoder(list[Templated])


class _Stored(msgspec.Struct):
    widths: list[int]  # the number of columns in each section
    narrow: bool  # the sections from `local` on are float32, and not float64
    events: msgspec.Raw


def word(digest: str) -> int:
    """A fingerprint as a row has it; 0 for any other text."""
    return int.from_bytes(bytes.fromhex(digest), "little") if len(digest) == 16 and not digest.strip(_HEX) else 0


class Column(int):
    """In `Template.columns`: where a value is, in its section."""


class _Visitor(Protocol):
    """Each method returns what replaces the value. Checks compare only texts with the same `key` and `parameter`."""

    def text(self, value: str, key: str, parameter: str = "") -> Any: ...
    def counter(self, value: int) -> Any: ...
    def number(self, value: float, section: Section) -> Any: ...
    def size(self, value: int, section: Section) -> Any: ...
    def sketch(self, value: Sketch, section: Section) -> Any: ...


def _visit(events: Sequence[Event], visitor: _Visitor) -> None:
    """The values that change from step to step. Their order here is their order in a section of the row."""
    text, number, size, sketch = visitor.text, visitor.number, visitor.size, visitor.sketch
    for event in events:
        event.time = number(event.time, "wide")
        if isinstance(event, e.Reduced | e.Rescaled):
            if isinstance(event, e.Reduced):
                event.index = visitor.counter(event.index)
            for each in event.gradients:
                each.local, each.reduced = sketch(each.local, "local"), sketch(each.reduced, "reduced")
                each.size, each.repeats = size(each.size, "size"), size(each.repeats, "repeats")
                each.share = None if each.share is None else visitor.counter(each.share)
        elif isinstance(event, e.Updating):
            event.groups = [{key: text(value, key) for key, value in group.items()} for group in event.groups]
            for before in event.parameters:
                name = before.name
                before.swept, before.touched = text(before.swept, "swept", name), text(before.touched, "touched", name)
                before.share = None if before.share is None else visitor.counter(before.share)
                if (gradient := before.gradient) is not None:
                    gradient.fingerprint = text(gradient.fingerprint, "gradient", name)
                    gradient.peak = gradient.peak if gradient.peak is None else number(gradient.peak, "peak")
        elif isinstance(event, e.Updated):
            for after in event.parameters:
                name = after.name
                after.weights, after.touched = text(after.weights, "weights", name), text(after.touched, "moved", name)
                after.state = {key: text(value, key, name) for key, value in after.state.items()}
        elif isinstance(event, e.Loss):
            event.value = event.value if event.value is None else number(event.value, "wide")
            event.divisor = number(event.divisor, "wide")
        elif isinstance(event, e.Fed):
            event.inputs, event.generators = text(event.inputs, "inputs"), text(event.generators, "generators")
        elif isinstance(event, e.Inspected):
            event.operands = {name: text(value, name) for name, value in event.operands.items()}
        elif isinstance(event, e.Buffers):
            event.fingerprints = {name: text(value, name) for name, value in event.fingerprints.items()}


def split(events: Sequence[Event]) -> tuple[bytes, bytes]:
    """The template and the row of one step's `Templated` events, which are changed."""
    _visit(events, taken := _Taking())
    for event in events:
        event.step = 0
    numbers = np.array([each for section in _SECTIONS[2:] for each in taken.numbers[section]], np.float64)
    with np.errstate(over="ignore"):
        narrow = bool(((rounded := numbers.astype("<f4")) == numbers).all())
    row = bytes.fromhex("".join(taken.exact)) + np.array(taken.numbers["wide"], "<f8").tobytes()
    row += (rounded if narrow else numbers.astype("<f8")).tobytes()
    widths = [len(taken.exact), *(len(taken.numbers[section]) for section in _SECTIONS[1:])]
    return _ENCODER.encode(_Stored(widths, narrow, msgspec.Raw(_ENCODER.encode(events)))), row + bytes(-len(row) % 8)


class Template:
    def __init__(self, content: bytes) -> None:
        stored = msgspec.msgpack.decode(content, type=_Stored)
        if len(stored.widths) != len(_SECTIONS) or min(stored.widths) < 0:
            raise ValueError("a template has seven widths")
        self._events, self._float = bytes(stored.events), np.dtype("<f4" if stored.narrow else "<f8")
        exact, wide, *rest = stored.widths
        self._exact, self._wide = exact, exact + wide
        stops = list(accumulate(rest))
        self._slices = dict(zip(_SECTIONS[2:], map(slice, [0, *stops], stops), strict=True))
        self.words: int = self._wide - (-stops[-1] * self._float.itemsize // 8)
        """The width of a row."""

    def section(self, rows: Words, section: Section) -> NDArray[Any]:
        """A view of those columns of one row, or of a matrix of rows."""
        if section == "exact":
            return rows[..., : self._exact]
        if section == "wide":
            return rows[..., self._exact : self._wide].view("<f8")
        return rows[..., self._wide :].view(self._float)[..., self._slices[section]]

    def events(self, row: Words, step: int) -> list[Event]:
        events: list[Event] = [*_EVENTS.decode(self._events)]
        numbers = {section: iter(self.section(row, section).tolist()) for section in _SECTIONS[1:]}
        _visit(events, _Filling(self.section(row, "exact").tobytes(), numbers))
        for event in events:
            event.step = step
        return events

    def columns_of(self, kind: type[Event]) -> list[Any]:
        return [each for each in self.columns[0] if isinstance(each, kind)]

    @cached_property
    def columns(self) -> tuple[list[Any], list[Label]]:
        """The events with a `Column` in place of each value that is in the row, and each exact column's label.

        A text has the column of its first value, and a sketch that of its first number.
        """
        events = _EVENTS.decode(self._events)
        _visit(events, locating := _Locating())
        return events, locating.labels


class _Taking:
    def __init__(self) -> None:
        self.exact: list[str] = []  # in hexadecimal
        self.numbers: dict[Section, list[Any]] = {section: [] for section in _SECTIONS[1:]}

    def text(self, value: str, key: str, parameter: str = "") -> str:
        if not value:
            return value
        if len(digest := value.removeprefix("#")) == 16 and not digest.strip(_HEX):
            self.exact.append(digest)
            return _DIGEST if digest is value else _MARKED_DIGEST
        rest, numbers = _without_numbers(value)
        self.exact += numbers
        return rest

    def counter(self, value: int) -> int:
        self.exact.append(struct.pack("<q", value).hex())
        return 0

    def number(self, value: float, section: Section) -> float:
        self.numbers[section].append(value)
        return 0.0

    def size(self, value: int, section: Section) -> int:
        self.numbers[section].append(min(value, _EXACT_IN_FLOAT32))
        return _IN_ROW if value < _EXACT_IN_FLOAT32 else value

    def sketch(self, value: Sketch, section: Section) -> Sketch:
        if len(value) != SKETCH or None in value:
            return value
        self.numbers[section] += value
        return [_IN_ROW]


@lru_cache(maxsize=256)
def _without_numbers(text: str) -> tuple[str, list[str]]:
    """Only a number that is written as `_written` writes it, so that the text comes back as it was."""
    numbers = []

    def take(match: re.Match[str]) -> str:
        if _written(number := float(match[0])) != match[0]:
            return match[0]
        numbers.append(struct.pack("<d", number).hex())
        return _NUMBER

    return _DECIMAL.sub(take, text), numbers


def _written(number: float) -> str:
    return repr(number).removesuffix(".0")


@lru_cache(maxsize=256)
def _number(digits: str) -> str:
    return _written(*struct.unpack("<d", bytes.fromhex(digits)))


class _Filling:
    def __init__(self, exact: bytes, numbers: dict[Section, Iterator[float]]) -> None:
        self._exact: Callable[[], str] = iter(exact.hex(" ", 8).split()).__next__
        self._numbers = numbers

    def text(self, value: str, key: str, parameter: str = "") -> str:
        if value == _DIGEST:
            return self._exact()
        if value == _MARKED_DIGEST:
            return "#" + self._exact()
        if value == _NUMBER:
            return _number(self._exact())
        return _MARKS.sub(self._value, value) if value else value

    def _value(self, mark: re.Match[str]) -> str:
        return self._exact() if mark[0] == _DIGEST else _number(self._exact())

    def counter(self, value: int) -> int:
        return int.from_bytes(bytes.fromhex(self._exact()), "little", signed=True)

    def number(self, value: float, section: Section) -> float:
        return next(self._numbers[section])

    def size(self, value: int, section: Section) -> int:
        stored = next(self._numbers[section])
        return int(stored) if value == _IN_ROW else value

    def sketch(self, value: Sketch, section: Section) -> Sketch:
        return [*islice(self._numbers[section], SKETCH)] if value == [_IN_ROW] else value


class _Locating:
    def __init__(self) -> None:
        self.labels: list[Label] = []
        self._used = dict.fromkeys(_SECTIONS, 0)

    def text(self, value: str, key: str, parameter: str = "") -> Column | str:
        first = len(self.labels)
        self.labels += [(key, parameter, place) for place in range(value.count(_DIGEST) + value.count(_NUMBER))]
        return Column(first) if len(self.labels) > first else value

    def counter(self, value: int) -> Column | str:
        return self.text(_DIGEST, "index")

    def number(self, value: float, section: Section, width: int = 1) -> Column:
        self._used[section] += width
        return Column(self._used[section] - width)

    def size(self, value: int, section: Section) -> Column:
        return self.number(value, section)

    def sketch(self, value: Sketch, section: Section) -> Column | Sketch:
        return self.number(0, section, SKETCH) if value == [_IN_ROW] else value
