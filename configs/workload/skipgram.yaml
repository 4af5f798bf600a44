_target_: rig.workloads.skipgram.SkipGram
vocabulary: 1000  # rows in each of the three tables
dim: 16  # width of a row
negatives: 5  # random contexts beside each true one
batch_size: 128  # samples in the global batch, at least 8
lr: 0.01  # of both optimizers
