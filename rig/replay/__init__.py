"""The reference runs. They journal measurements, and checks apply the thresholds."""
