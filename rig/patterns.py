"""Glob patterns over tensor names and finding codes."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(name: str, pattern: str) -> bool:
    """Only `*` and `?` are special: brackets belong to names such as `graphs[0]`."""
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches the name, or a module or container that the name lies in."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return any(matches(name, pattern + below) for pattern in patterns for below in ("", ".*", "[*"))
