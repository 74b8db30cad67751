"""Keeps the state of a run: in checkpoints, in copies in memory, and by pausing at a NaN."""
