# @package _global_
defaults:
  - /workload: duplicate_indices
  - _self_

description: One row looked up 20,481 times, then counts around powers of two
strategy: ddp
world_size: 2
steps: 13
