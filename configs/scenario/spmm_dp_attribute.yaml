# @package _global_
defaults:
  - /workload: spmm_attribute
  - _self_

description: A sparse matrix kept as a plain attribute stays on cuda:0
strategy: dp
world_size: 4
expect: [placement.unregistered-tensor]
