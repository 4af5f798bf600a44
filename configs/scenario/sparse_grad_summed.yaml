# @package _global_
defaults:
  - /workload: sparse_grad_summed
  - _self_

description: A communication hook sums the sparse gradients instead of averaging them
strategy: ddp
world_size: 2
expect: [parity.replay-differs]
