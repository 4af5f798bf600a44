# @package _global_
defaults:
  - /workload: empty_bags
  - _self_

description: All bags empty, on one rank and on all; SparseAdam beside Adam
strategy: ddp
world_size: 2
