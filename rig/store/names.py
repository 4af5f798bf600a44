"""Compares the names of tensors, and the keys of state dicts, whatever wrapped the model."""

_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_dmp_wrapped_module"}


def unwrapped(name: str) -> str:
    """Without the parts that wrappers add, and without the prefix of a second model, such as `Net#2.`."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS and "#" not in part)


def without_prefix(name: str) -> str:
    """A second model's names have a prefix such as `Net#2.`, and it may be the first model built again."""
    return name.partition(".")[2] if "#" in name else name


def endings(key: str) -> list[str]:
    """The names that a key may stand for, longest first."""
    parts = unwrapped(key).split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def is_optimizer_state(key: str) -> bool:
    """A key such as `optimizer.state.0.exp_avg`, or with a parameter's name in place of the number."""
    return "state" in key.split(".")[:-2]
