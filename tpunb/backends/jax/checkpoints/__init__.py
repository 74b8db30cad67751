"""Checkpoints of JAX states, on the disk and in memory."""
