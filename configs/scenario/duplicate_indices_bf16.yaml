# @package _global_
defaults:
  - /workload: duplicate_indices
  - _self_

description: In bf16 the sum of a row's duplicates stops at 256
strategy: ddp
world_size: 2
dtype: bf16
expect: [parity.saturated-sum]
