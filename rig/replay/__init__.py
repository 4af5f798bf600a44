"""Reruns a training step in one process, and records how far the run is from that reference.

`parity_runner`, `replay`, `world_size`, `resume`, `restart` and `resharding` drive a Workload. The other modules only
join shards and compare steps.
"""
