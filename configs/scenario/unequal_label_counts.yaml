# @package _global_
defaults:
  - /workload: unequal_label_counts
  - _self_

description: Each rank averages its loss over another number of labels
strategy: ddp
world_size: 2
expect: [parity.global-batch-differs]
