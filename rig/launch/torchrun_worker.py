"""What `launcher=torchrun` has torchrun start. It is run by its path, and takes its order from a private folder."""

import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    scratch = Path(sys.argv[1])
    sys.path[:], order = pickle.loads((scratch / "order").read_bytes())

    from rig.errors import UsageError
    from rig.launch import joined, outside

    config, instance, argv = pickle.loads(order)
    place = outside.find()
    assert place is not None
    try:
        joined.run(place, config, instance, argv, announce=lambda report: None)
    except UsageError as error:
        if place.rank == 0:
            (scratch / "refusal").write_text(str(error), encoding="utf-8")
