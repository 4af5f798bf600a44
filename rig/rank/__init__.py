"""The code that runs inside a rank: its set-up, the training loop, and the start-up of a watched script."""
