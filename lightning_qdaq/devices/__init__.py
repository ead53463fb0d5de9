"""Which GPUs exist, and whose turn it is on each."""
