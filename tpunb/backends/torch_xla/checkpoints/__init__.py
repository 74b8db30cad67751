"""Checkpoints of torch modules and optimizers."""
