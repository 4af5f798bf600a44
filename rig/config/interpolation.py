"""OmegaConf's `${...}` references."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rig.config import limits
from rig.errors import UsageError
from rig.patching import Patches

_TOO_MANY = f"more than {limits.MAX_REFERENCES:,} references have to be followed, which is the limit."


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
    check_references(values)
    try:
        config = OmegaConf.create(values)
        with _limited(config):
            resolved = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UsageError(f"{error.full_key} has no value (it is ???). Set it: {error.full_key}=VALUE") from None
    except (OmegaConfBaseException, RecursionError) as error:
        if isinstance(error, RecursionError) or str(error).startswith("RecursionError"):  # OmegaConf may wrap it
            raise limits.Exceeded("references lead in a circle, or through too many others.") from None
        raise UsageError(describe(error)) from None
    assert isinstance(resolved, dict)
    if limits.size_of(resolved).depth > limits.MAX_DEPTH:
        raise limits.Exceeded(f"with references resolved, {limits.TOO_DEEP}")
    return {str(key): value for key, value in resolved.items()}


def check_references(value: object) -> None:
    """Before OmegaConf parses them, which is slow and recursive. An escaped `${` is no reference."""
    texts = [text for text in _strings(value) if "${" in text]
    if sum(text.count("${") - text.count("\\${") for text in texts) > limits.MAX_REFERENCES:
        raise limits.Exceeded(_TOO_MANY)
    for text in texts:
        if text.count("${") > text.count("\\${"):
            limits.check_brackets(re.sub("['\"]", "", text[text.index("${") :]))  # references nest inside quotes too


@contextmanager
def _limited(config: Any) -> Iterator[None]:
    """OmegaConf resolves a value anew for each reference to it, so a few lines can take exponential time.

    It has no hook for this. All references pass through these two methods, in the versions that Hydra 1.3 allows.
    """
    from omegaconf import Container, Node, OmegaConf

    followed, repeated = 0, limits.Size()

    def check() -> None:
        if followed > limits.MAX_REFERENCES:
            raise limits.Exceeded(_TOO_MANY)
        limits.check_repeated(repeated, "references")

    def counting(method: Callable[..., Any]) -> Callable[..., Any]:
        def counted(container: Container, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal followed
            if container._get_root() is not config:  # another thread's config
                return method(container, *args, **kwargs)
            followed += 1
            check()
            value = result = method(container, *args, **kwargs)
            if isinstance(result, Node):
                value = OmegaConf.to_container(result) if isinstance(result, Container) else result._value()
            repeated.add(limits.size_of(value))
            check()
            return result

        return counted

    with Patches() as stack:
        stack.callback(check)  # OmegaConf has wrapped the first refusal in an error of its own
        for name in ("_resolve_node_interpolation", "_evaluate_custom_resolver"):
            stack.decorate(Container, name, counting)
        yield


def describe(error: Exception) -> str:
    """One line for an error of OmegaConf's, whose own message runs to several."""
    return f"cannot resolve {getattr(error, 'full_key', None) or 'a value'}: {str(error).splitlines()[0].rstrip('.')}."


def escape(value: Any) -> Any:
    """Escape each `${`, so that resolving the result gives `value`."""
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def has_reference(value: object) -> bool:
    return any("${" in text for text in _strings(value))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
