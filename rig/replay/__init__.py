"""Reruns a training step in one process, and records how far the run is from that reference.

`parity_runner`, `replay`, `world_size` and `resume` drive a Workload. The other modules only compare steps.
"""
