"""Messages for a name that does not exist."""

from collections.abc import Iterable
from difflib import get_close_matches


def nearest(name: object, choices: Iterable[str]) -> str | None:
    """The choice that `name` most likely misspells, if any is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(str(name).strip().lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def unknown(what: str, name: object, choices: Iterable[str]) -> str:
    """For example: unknown strategy 'dpp'. Did you mean 'dp'? Choose from: single, dp, ddp."""
    choices = list(choices)
    guess = nearest(name, choices)
    message = f"unknown {what} {name!r}."
    if guess is not None:
        message += f" Did you mean {guess!r}?"
    if choices:
        message += f" Choose from: {', '.join(choices)}."
    return message
