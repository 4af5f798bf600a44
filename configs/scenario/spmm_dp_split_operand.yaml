# @package _global_
defaults:
  - /workload: spmm_split_operand
  - _self_

description: DataParallel splits a product's operand, and the matrix stays on cuda:0
strategy: dp
world_size: 4
expect: [placement.split-operand, placement.unregistered-tensor]
