# @package _global_
defaults:
  - /workload: spmm
  - _self_

description: A 3x4 sparse product, written correctly, under DDP
strategy: ddp
world_size: 2
