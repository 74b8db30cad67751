"""Copies of values in the agents' memory, for `%tpu_protect` and for `Checkpoints(memory_every=...)`."""
