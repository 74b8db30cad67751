"""Reads the text of a partitioned XLA program."""
