# @package _global_
defaults:
  - /workload: spmm_sparse_buffer
  - _self_

description: DDP cannot broadcast a sparse buffer
strategy: ddp
world_size: 2
expect: [placement.sparse-buffer]
