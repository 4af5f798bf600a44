# @package _global_
defaults:
  - /workload: spmm
  - _self_

description: A 3x4 sparse product, written correctly, under DataParallel on 4 GPUs
strategy: dp
world_size: 4
