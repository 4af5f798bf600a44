# @package _global_
defaults:
  - /workload: spmm
  - _self_

description: A 3x4 sparse product, written correctly, on one GPU
strategy: single
world_size: 1
