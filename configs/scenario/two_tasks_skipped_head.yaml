# @package _global_
defaults:
  - /workload: two_tasks_skipped_head
  - _self_

description: Each rank skips another head, and FSDP mixes their gradients
strategy: fsdp
world_size: 2
expect: [reduction.different-parameters]
