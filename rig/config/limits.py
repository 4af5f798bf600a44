"""Limits on a config's size. Hydra and OmegaConf copy every value several times, and have no limit on recursion."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import yaml

from rig.errors import UsageError

MAX_BYTES = 2 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 40
MAX_REPEATED_VALUES = 20_000  # by aliases, or by references
MAX_REFERENCES = 1_000
MAX_FILES = 100
MAX_DIGITS = 3_000  # Python prints no integer of more than 4,300, and a hexadecimal one has fewer

TOO_DEEP = f"values are nested more than {MAX_DEPTH} levels deep, which is the limit."

_QUOTED_OR_BRACKET = re.compile(r"""'[^']*'|"[^"]*"|\\.|[][{}()]""")


class Exceeded(UsageError):
    """The message gives the cause and the limit. The caller adds the file's name."""


@dataclass
class Size:
    values: int = 0
    characters: int = 0
    depth: int = 0

    def add(self, other: "Size", *, below: int = 0) -> None:
        self.values += other.values
        self.characters += other.characters
        self.depth = max(self.depth, other.depth + below)


def size_of(value: object) -> Size:
    size, level = Size(), [value]
    while level:
        size.values += len(level)
        size.characters += sum(len(each) for each in level if isinstance(each, str | bytes))
        containers = [each for each in level if isinstance(each, dict | list | tuple)]
        size.depth += bool(containers)
        level = [item for each in containers for item in ((*each, *each.values()) if isinstance(each, dict) else each)]
    return size


def check_repeated(repeated: Size, by: str) -> None:
    if repeated.values > MAX_REPEATED_VALUES:
        raise Exceeded(f"{by} repeat more than {MAX_REPEATED_VALUES:,} values, which is the limit.")
    if repeated.characters > MAX_BYTES:
        raise Exceeded(f"{by} repeat more than {MAX_BYTES >> 20} MiB of text, which is the limit.")


def check_brackets(text: str) -> None:
    """For text in Hydra's grammar of overrides, or OmegaConf's of references."""
    depth = 0
    for token in _QUOTED_OR_BRACKET.findall(text):
        depth += (token in ("[", "{", "(")) - (token in ("]", "}", ")"))
        if depth > MAX_DEPTH:
            raise Exceeded(TOO_DEEP)


def check_yaml(text: str) -> None:
    """Measures the text as a stream of events, before anything is built. Syntax errors are left to the loader."""
    # libyaml is 20 times as fast, and refuses a few texts that PyYAML takes.
    for parser in (getattr(yaml, "CSafeLoader", yaml.SafeLoader), yaml.SafeLoader):
        try:
            _check_events(yaml.parse(text, parser))
            return
        except (yaml.YAMLError, ValueError) as error:
            if isinstance(error, Exceeded):
                raise


def _check_events(events: Iterable[yaml.Event]) -> None:
    anchors: dict[str, Size | None] = {}  # None while the anchored list or mapping is still open
    parents: list[tuple[str | None, Size]] = [(None, Size())]
    written, repeated = 0, Size()
    for event in events:
        anchor = getattr(event, "anchor", None)
        try:
            if isinstance(event, yaml.AliasEvent):
                if (size := anchors.get(str(anchor), Size())) is None:
                    raise Exceeded(f"the alias *{anchor} is used inside the value that it names.")
                repeated.add(size)
                check_repeated(repeated, "aliases")
                anchor = None
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, size = parents.pop()
            elif isinstance(event, yaml.ScalarEvent):
                written, size = written + 1, Size(1, len(event.value))
            elif isinstance(event, yaml.CollectionStartEvent):
                written, size = written + 1, None
                parents.append((anchor, Size(1, 0, 1)))
            else:
                continue
            if anchor is not None:
                anchors[anchor] = size
            if size is not None:
                parents[-1][1].add(size, below=1)
            if len(parents) - 1 + (size.depth if size else 0) > MAX_DEPTH:
                raise Exceeded(TOO_DEEP)
            if written > MAX_VALUES:
                raise Exceeded(f"there are more than {MAX_VALUES:,} keys and values, which is the limit.")
        except Exceeded as error:
            raise Exceeded(f"line {event.start_mark.line + 1 if event.start_mark else 1}: {error}") from None
