# @package _global_
defaults:
  - /workload: trees_padded_through_data
  - _self_

description: Tree encodings padded through .data break the backward of cat
strategy: ddp
world_size: 2
expect: [gradient.activation-resized]
