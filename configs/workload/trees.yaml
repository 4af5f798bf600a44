_target_: rig.workloads.trees.Trees
lengths: [85, 57]  # nodes in a tree; the batch's trees take these in turn
hidden: 512  # width of a node's encoding
batch_size: 8  # samples in the global batch, at least 8
lr: 0.001  # Adam's learning rate
