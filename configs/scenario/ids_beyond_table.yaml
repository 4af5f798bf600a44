# @package _global_
defaults:
  - /workload: ids_beyond_table
  - _self_

description: A sharded table has fewer rows than the data has ids; needs TorchRec
strategy: torchrec
world_size: 2
expect: [gradient.id-out-of-range]
