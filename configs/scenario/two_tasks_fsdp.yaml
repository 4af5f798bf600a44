# @package _global_
defaults:
  - /workload: two_tasks
  - _self_

description: A table, residual blocks and two heads, sharded with fully_shard
strategy: fsdp
world_size: 2
