# @package _global_
defaults:
  - /workload: trees
  - _self_

description: Tree encodings padded with F.pad, then concatenated
strategy: ddp
world_size: 2
