"""Escapes text that comes from users, such as names and the messages of exceptions."""

import unicodedata

# Control characters can steer a terminal, XML cannot hold some of them, and UTF-8 cannot hold surrogates.
_ESCAPED = ("Cc", "Cf", "Cs", "Cn")


def printable(text: str) -> str:
    """Write control characters, except newlines, as Python's escape sequences."""
    if text.isprintable():
        return text
    return "".join(repr(c)[1:-1] if c != "\n" and unicodedata.category(c) in _ESCAPED else c for c in text)
