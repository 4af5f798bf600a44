"""Messages on stderr, which may be closed or on a full disk. Neither may end a job or change an exit code."""

import contextlib
import os
import sys
from collections.abc import Iterator


def say(message: str) -> None:
    with optional():
        print(f"rig: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def optional() -> Iterator[None]:
    """What the block cannot write to stderr is dropped."""
    try:
        yield
    except (OSError, ValueError, SystemExit):  # rich raises SystemExit for a closed pipe
        # Python flushes again as it exits, and a failure there would make the exit code 120.
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as sink:  # noqa: PTH123
            original = os.dup(descriptor := sys.stderr.fileno())
            try:
                os.dup2(sink.fileno(), descriptor)
                sys.stderr.flush()
            finally:
                os.dup2(original, descriptor)
                os.close(original)
