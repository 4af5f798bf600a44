"""OmegaConf's `${...}` references."""

import re
from collections.abc import Iterator
from typing import Any

from rig.errors import UsageError


def resolve(values: dict[str, Any]) -> dict[str, Any]:
    """Replace each reference by its value, and refuse a `???` that nobody filled in."""
    if not any("${" in text or text == "???" for text in _strings(values)):
        return values
    # Imported here, so that a run without references does not wait for Hydra.
    from hydra.core.utils import setup_globals
    from omegaconf import OmegaConf
    from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

    if not OmegaConf.has_resolver("now"):
        setup_globals()
    try:
        resolved = OmegaConf.to_container(OmegaConf.create(values), resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UsageError(f"{error.full_key} has no value (it is ???). Set it: {error.full_key}=VALUE") from None
    except OmegaConfBaseException as error:
        raise UsageError(describe(error)) from None
    assert isinstance(resolved, dict)
    return {str(key): value for key, value in resolved.items()}


def describe(error: Exception) -> str:
    """One line for an error of OmegaConf's, whose own message runs to several."""
    return f"cannot resolve {getattr(error, 'full_key', None) or 'a value'}: {str(error).splitlines()[0].rstrip('.')}."


def escape(value: Any) -> Any:
    """The value that resolves to `value`."""
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def has_reference(value: object) -> bool:
    return any("${" in text for text in _strings(value))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
