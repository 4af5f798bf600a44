"""Makes `os.rename` and `os.replace` work where an overlay in a user namespace refuses them.

It refuses, with EXDEV, to rename a folder that existed before the run. Also, one real file system is several overlays.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rig.patching import Patches


def copy_across_layers() -> None:
    """This lasts as long as the process, and reaches the processes that it forks."""
    for name in "rename", "replace":
        Patches().wrap(os, name, _rename_or_copy)


def _rename_or_copy(rename: Callable[..., None], src: Any, dst: Any, **descriptors: int | None) -> None:
    try:
        return rename(src, dst, **descriptors)
    except OSError as error:
        if error.errno != errno.EXDEV or any(descriptors.values()):
            raise
    source, target = Path(os.fsdecode(src)), Path(os.fsdecode(dst))
    # Other ranks must not see a partial copy.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as folder:
        copy = Path(folder, "copy")
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, copy, symlinks=True)
            rename(copy, target)
            shutil.rmtree(source)
        else:
            shutil.copy2(source, copy, follow_symlinks=False)
            rename(copy, target)
            source.unlink()
    return None
